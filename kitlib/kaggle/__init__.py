"""To Kaggle and on it: datasets, kernels and publishing. Only `publish` sends anything."""
