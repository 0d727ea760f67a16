"""Gates, their dial and how they attach to a transformer. Nothing here knows about audio."""
