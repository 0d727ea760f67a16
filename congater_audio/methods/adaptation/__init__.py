"""A dial for a new recorder, from a few unlabelled clips."""
