"""From audio to scores, with NumPy and ONNX Runtime alone."""
