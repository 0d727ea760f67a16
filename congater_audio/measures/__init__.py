"""Tensors in, a number out: probes, their folds, intervals, and what an embedding keeps."""
