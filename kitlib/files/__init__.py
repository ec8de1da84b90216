"""Reading and writing: audio, tables, annotations, stored results, Kaggle's mounts and notebooks."""
