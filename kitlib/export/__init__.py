"""From a trained model to ONNX, and the rewrites that make it fast on a CPU."""
