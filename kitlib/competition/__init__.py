"""A competition: its edition, tables, folds, metric and submission form."""
