"""Pictures for the notebooks: matplotlib figures to be a cell's value, or `show_` functions that display several."""
