"""The commands. Each parses its arguments, locks what it rewrites, calls what a Python user calls, and prints.

A command imports the rest of the package only when it runs, so that --help does not wait for torch.
"""
