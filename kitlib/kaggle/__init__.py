"""To Kaggle and on it: datasets, kernels, publishing and mounts. Only `publish` sends anything."""
