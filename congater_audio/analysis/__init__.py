"""What the dial does: probes, sweeps, tuning and their figures."""
