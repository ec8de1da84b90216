"""For the field: `predict`, detections and their exports."""
