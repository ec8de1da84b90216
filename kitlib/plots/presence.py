"""Pictures of the presence model."""

import pandas as pd
from IPython.display import display
from matplotlib.figure import Figure

from kitlib.competition.reader import Competition
from kitlib.files.audio import read_excerpt
from kitlib.plots.canvas import canvas, text
from kitlib.plots.sound import draw_spectrogram
from kitlib.presence.study import CARD, CARD_CHECK, ITERATES, Study


def presence_iterate(study: Study, iterate: str) -> Figure:
    """The ROC curves of the scores made so far (their first split), and the importances of the 24 features."""
    figure, (left, right) = canvas(1, 2, (12, 5.5))
    for label, curve in study.curves[iterate].items():
        left.plot(*curve, "--" if label.startswith((CARD, CARD_CHECK, "training")) else "-", label=text(label))
    left.plot([0, 1], [0, 1], color="0.85", zorder=0)
    left.set(xlabel="False positive rate", ylabel="True positive rate", title=f"The {iterate} iterate")
    left.legend(fontsize=8, loc="lower right")
    if study.settings.embeddings:  # their dimensions mean nothing to a reader
        right.remove()
        return figure
    right.barh(study.settings.features.columns, study.final[ITERATES.index(iterate)].classifier.feature_importances_)
    right.set(xlabel="Share of the mean gain per split", title="Feature importances", ylim=(23.6, -0.6))
    return figure


def show_strong_labels(labels: pd.DataFrame, competition: Competition, count: int = 4) -> None:
    """The first minute of the recordings whose probability varies most, over their spectrograms."""
    labels = labels[labels["end"] <= 60]
    paths = dict(competition.recordings[["filename", "path"]].to_numpy())
    for file in labels.groupby("file")["probability"].std().fillna(0).astype(float).nlargest(count).index:
        rows = labels[labels["file"] == file]
        samples = read_excerpt(paths[file], 0, 60)
        figure, axes = canvas(size=(12, 2.2))
        draw_spectrogram(axes, samples)
        axes.set(title=text(file), xlabel="Seconds")
        over = axes.twinx()
        over.hlines(rows["probability"], rows["start"], rows["end"], color="cyan", linewidth=3)
        over.set(ylabel="Probability", ylim=(-0.05, 1.05))
        display(figure)
