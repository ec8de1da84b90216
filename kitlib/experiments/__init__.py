"""Runs as experiments: `train`, what a run learns from, its folder and identity, sweeps, rounds and the log."""
