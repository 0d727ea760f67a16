"""Training gates, and teaching a task to a model that has none yet."""
