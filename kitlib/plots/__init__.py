"""Pictures for the notebooks. Each function returns a matplotlib figure, which a notebook shows as a cell's value."""
