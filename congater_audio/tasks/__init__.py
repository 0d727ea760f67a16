"""What a model predicts: each kind of target with its loss and its metric."""

# Importing a task registers it.
from . import classes as classes
from . import custom as custom
from . import numbers as numbers
from . import tags as tags
from .base import TASKS as TASKS
from .base import Task as Task
