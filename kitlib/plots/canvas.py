"""What all pictures share."""

from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

# Names stay text in the notebooks' tables too.
pd.set_option("display.html.use_mathjax", False)
pd.set_option("display.max_colwidth", 120)  # room for what a score is of


def canvas(
    rows: int = 1, columns: int = 1, size: tuple[float, float] = (10, 3.5), **options: Any
) -> tuple[Figure, Any]:
    """A figure of `size` inches and its axes, as from `plt.subplots`, that is shown only where it is asked for."""
    figure, axes = plt.subplots(rows, columns, figsize=size, layout="constrained", **options)
    plt.close(figure)
    return figure, axes


def text(name: object) -> str:
    """A user's name for something, safe from being read as a formula."""
    return str(name).replace("$", r"\$")


def nothing(reason: str) -> Figure:
    """A line of text in place of a picture."""
    figure, axes = canvas(size=(8, 0.4))
    axes.set_axis_off()
    axes.text(0, 0.5, reason, color="0.35", verticalalignment="center")
    return figure
