"""Measuring a model, with gates or without: sweeps, tuning, audits and comparisons, and their reports."""
