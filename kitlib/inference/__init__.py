"""From audio to scores. The offline run needs only NumPy and ONNX Runtime."""
