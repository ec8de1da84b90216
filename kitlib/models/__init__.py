"""A model: a front end, a local predictor and a pooling."""
