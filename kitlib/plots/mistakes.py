"""Pictures of a review."""

import numpy as np
import pandas as pd
from IPython.display import display
from matplotlib.figure import Figure
from scipy.special import expit

from kitlib.ensemble.review import Review
from kitlib.files import audio
from kitlib.plots.canvas import canvas, nothing, text
from kitlib.plots.sound import draw_spectrogram, player

_CONTEXT_S = 7.5
_MOST_CLASSES = 40


def class_scores(review: Review) -> Figure:
    """The AUC of the worst classes, for the blend and each member."""
    table = review.class_table().dropna(subset="AUC")[:_MOST_CLASSES]
    if table.empty:
        return nothing("No class has held-out windows both with and without it.")
    figure, axes = canvas(size=(9, 1.3 + 0.22 * len(table)))
    labels = [f"{text(name)} ({count})" for name, count in zip(table["name"], table["labelled windows"])]
    axes.barh(range(len(table)), table["AUC"], color="0.8", label="together")
    for name in review.members:
        axes.plot(table[f"AUC of {name}"], range(len(table)), ".", label=text(name), clip_on=False)
    axes.set_yticks(range(len(table)), labels)
    axes.axvline(0.5, color="0.4", linestyle=":")
    axes.set(title="The worst classes (labelled windows)", xlabel="AUC", xlim=(0, 1), ylim=(len(table), -1))
    figure.legend(loc="outside right upper", fontsize=8)
    return figure


def case_figure(review: Review, case: pd.Series) -> Figure:
    """One row of a review's cases: its spectrogram, over each member's timeline for the class."""
    oof = review.oof
    row = case.name
    code = case["class"]
    file = oof.file_of[row]
    focal = oof.is_focal
    context_s = 0 if focal else _CONTEXT_S
    start = max(0, case["start"] - context_s)
    samples = audio.read_excerpt(oof.files["path"].iloc[file], start, case["end"] + context_s - start)
    figure, (above, below) = canvas(2, 1, (11, 3.8), sharex=True, height_ratios=[3, 2])
    draw_spectrogram(above, samples, start)
    title = f"{case['name']}: {case['probability']:.2f}. Labelled as: {case['labelled as']}\n{case['file']}"
    above.set_title(text(title), loc="left", fontsize=10, wrap=True)

    offset = start if focal else 0
    column = oof.competition.classes.index(code)
    rows = np.flatnonzero(oof.file_of == file)
    starts = oof.windows["start"].to_numpy()[rows] + offset
    spans = [(first, oof.window_s) for first in starts[oof.truth[rows, column]]]
    below.broken_barh(spans, (-0.05, 1.1), color="0.85", label="in the label")
    below.hlines(review.blended[oof.rows[rows], column], starts, starts + oof.window_s, "black", label="together")
    people = review.blend.for_probabilities()
    scale, shift = review.blend.calibration or (1, 0)
    for number, member in enumerate(review.blend.members):
        for run, line in enumerate(line for line in oof.timelines[member][file] if code in line.classes):
            values = expit(scale * people.rule.logits(line)[:, line.classes.index(code)] + shift)
            below.plot(line.times + offset, values, ".-", color=f"C{number}", label=None if run else text(member.name))
    for edge in (case["start"], case["end"]):
        above.axvline(edge, color="white", linestyle="--")
        below.axvline(edge, color="0.3", linestyle="--")
    below.set(xlabel="seconds", ylabel="probability", ylim=(-0.05, 1.05))
    below.set_xlim(start, max(case["end"], start + len(samples) / audio.RATE))
    figure.legend(loc="outside right lower", fontsize=8)
    return figure


def show_cases(review: Review, cases: pd.DataFrame) -> None:
    """Display the table, and for each case its picture and a player of its window."""
    if cases.empty:
        print("There are none.")
        return
    display(cases.reset_index(drop=True).round(3))
    for row, case in cases.iterrows():
        samples = audio.read_excerpt(review.oof.windows["path"].iloc[row], case["start"], case["end"] - case["start"])
        display(*[case_figure(review, case), player(samples)] if len(samples) else ["The audio ends before this."])
