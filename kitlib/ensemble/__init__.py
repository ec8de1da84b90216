"""From runs to a blend: out-of-fold (OOF) predictions, the search, comparison and review."""
