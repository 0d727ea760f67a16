"""A wrapped model as users meet it: adding gates, turning them, storing and exporting them."""
