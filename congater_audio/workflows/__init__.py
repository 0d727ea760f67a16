"""One file a command: a manifest and a run folder in, results out."""
