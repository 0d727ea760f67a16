"""Reading the task from the depths of a model: for a new head, for a dial, and for `adapt`."""
