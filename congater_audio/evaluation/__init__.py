"""Measuring a model, with gates or without: probes, sweeps, tuning, and their tables and figures."""
