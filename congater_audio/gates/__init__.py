"""The kinds of gate, and the dial that turns them. Nothing here knows about models."""

from . import depth as depth  # importing a kind registers it
from . import equalizer as equalizer
from . import projection as projection
from . import recentring as recentring
from . import scaling as scaling
from . import shrinkage as shrinkage
from .base import GATES as GATES
from .base import Gate as Gate
