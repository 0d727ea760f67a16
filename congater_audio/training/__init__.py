"""The gradient loop with its checkpoints and reports, for the methods that need one."""
