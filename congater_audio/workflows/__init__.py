"""What a Python user calls and a command calls too: a model and data as it lies go in, and results come out."""
