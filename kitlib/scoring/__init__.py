"""Scoring many files on this machine: on its GPU if it has one, and each file only once."""
