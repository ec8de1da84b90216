"""From a dataset and a model to weights, and no more."""
