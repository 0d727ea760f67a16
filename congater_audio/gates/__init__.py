"""The kinds of gate, and the dial that turns them. Nothing here knows about models."""

from . import scaling as scaling  # importing a kind registers it
from .base import GATES as GATES
from .base import Gate as Gate
