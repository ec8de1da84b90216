"""Pictures of the presence model."""

import matplotlib.pyplot as plt
import pandas as pd

from kitlib.audio import read_excerpt
from kitlib.competition.reader import Competition
from kitlib.plots.sound import draw_spectrogram
from kitlib.presence.study import CARD, CARD_CHECK, ITERATES, Study


def plot_iterate(study: Study, iterate: str) -> None:
    """The ROC curves of the scores made so far (their first split), and the features' importances."""
    _, (left, right) = plt.subplots(1, 2, figsize=(12, 5.5), layout="constrained")
    for label, curve in study.curves[iterate].items():
        left.plot(*curve, "--" if label.startswith((CARD, CARD_CHECK, "training")) else "-", label=label)
    left.plot([0, 1], [0, 1], color="0.85", zorder=0)
    left.set(xlabel="False positive rate", ylabel="True positive rate", title=f"The {iterate} iterate")
    for text in left.legend(fontsize=8, loc="lower right").get_texts():
        text.set_parse_math(False)
    right.barh(study.settings.features.names, study.final[ITERATES.index(iterate)].classifier.feature_importances_)
    right.set(xlabel="Share of the mean gain per split", title="Feature importances", ylim=(23.6, -0.6))
    plt.show()


def plot_strong_labels(labels: pd.DataFrame, competition: Competition, count: int = 4) -> None:
    """The first minute of the recordings whose probability varies most, over their spectrograms."""
    labels, paths = labels[labels["end"] <= 60], dict(competition.recordings[["filename", "path"]].to_numpy())
    for file in labels.groupby("file")["probability"].std().fillna(0).astype(float).nlargest(count).index:
        rows, samples = labels[labels["file"] == file], read_excerpt(paths[file], 0, 60)
        _, axes = plt.subplots(figsize=(12, 2.2), layout="constrained")
        draw_spectrogram(axes, samples)
        axes.set_xlabel("Seconds")
        axes.set_title(file, parse_math=False)
        over = axes.twinx()
        over.hlines(rows["probability"], rows["start"], rows["end"], color="cyan", linewidth=3)
        over.set(ylabel="Probability", ylim=(-0.05, 1.05))
        plt.show()
