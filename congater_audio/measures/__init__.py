"""Functions from tensors to figures: probes, their folds, intervals, and what an embedding retains."""
