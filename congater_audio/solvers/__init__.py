"""Tensors in, a gate out. Solvers compute on the CPU, and know no model, loader, task or file."""
