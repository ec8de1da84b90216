"""Runs, timelines, post-processing, blends and bundles. Scoring needs only NumPy and ONNX Runtime."""
