"""A dial for a new recorder, from a few of its clips, with labels or without."""
