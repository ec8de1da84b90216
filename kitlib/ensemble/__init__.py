"""From runs to a blend: held-out scores, search, comparison and pseudo-labels."""
