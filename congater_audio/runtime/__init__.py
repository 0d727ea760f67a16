"""Running any model on batches, on any hardware. It needs neither gates nor a trainer."""
