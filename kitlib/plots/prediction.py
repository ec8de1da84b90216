"""A recording to see and hear, with what a run makes of it."""

import numpy as np
import pandas as pd
from IPython.display import display
from matplotlib.figure import Figure

from kitlib.ensemble.oof import OutOfFold
from kitlib.field.predict import predict
from kitlib.files import audio
from kitlib.inference.run import Run
from kitlib.plots.canvas import canvas, text
from kitlib.plots.sound import draw_spectrogram, player

_SHOWN_WINDOWS = 6
_SHOWN_CLASSES = 6


def show_prediction(run: Run, oof: OutOfFold) -> None:
    """Display a run's probabilities over the spectrogram of the first labelled call in `oof`, and a player."""
    calls = oof.windows[oof.truth.any(axis=1)]
    if calls.empty:
        print("No held-out file has a labelled call to show.")
        return
    first = calls.iloc[0]
    calls = calls[calls["path"] == first["path"]]
    table = predict(run, first["path"])
    table = table[table["end"] > first["start"]].head(_SHOWN_WINDOWS)
    if table.empty:
        print(f"{first['path']} ends before its first labelled call.")
        return
    start = table["start"].iloc[0]
    samples = audio.read_excerpt(first["path"], start, table["end"].iloc[-1] - start)
    if oof.is_focal:  # its label is of the whole recording
        calls = calls.assign(start=0, end=np.inf)
    display(prediction_figure(table, calls, samples), player(samples))


def prediction_figure(table: pd.DataFrame, calls: pd.DataFrame, samples: np.ndarray) -> Figure:
    """Some rows of `predict` over their 32 kHz `samples`. `calls` has the `start`, `end` and `labels` of that file."""
    middles = ((table["start"] + table["end"]) / 2).to_numpy()
    marks = [
        (middle, code)
        for call in calls.itertuples()
        for middle in middles[(middles >= call.start) & (middles < call.end)]
        for code in call.labels
        if code in table
    ]
    likeliest = table.iloc[:, 3:].max().nlargest(_SHOWN_CLASSES).index
    codes = list(dict.fromkeys([*likeliest, *(code for _, code in marks)]))
    edges = [*table["start"], table["end"].iloc[-1]]

    figure, (above, below) = canvas(2, 1, (11, 3 + 0.28 * len(codes)), sharex=True, height_ratios=[len(codes), 8])
    cells = above.pcolormesh(edges, np.arange(len(codes) + 1) - 0.5, table[codes].T, cmap="Blues", vmin=0, vmax=1)
    above.scatter([time for time, _ in marks], [codes.index(code) for _, code in marks], c="orange", edgecolors="black")
    above.set_yticks(range(len(codes)), [text(table.attrs["names"].get(code, code)) for code in codes])
    above.invert_yaxis()
    name = table["file"].iloc[0].rpartition("/")[2]
    above.set_title(text(f"{name}, which this run never heard. Dots mark the labels."), loc="left", fontsize=10)
    figure.colorbar(cells, ax=above, label="probability", pad=0.01, aspect=10)
    draw_spectrogram(below, samples, edges[0])
    below.set(xlabel="seconds", xlim=(edges[0], edges[-1]))
    return figure
