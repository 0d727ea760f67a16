"""What a model predicts: each kind of target with its loss and its metric."""

from . import classes as classes  # importing a task registers it
from . import custom as custom
from . import numbers as numbers
from . import tags as tags
from .base import TASKS as TASKS
from .base import Task as Task
