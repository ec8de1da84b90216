"""Pictures of training, pseudo-labels and the search."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure

from kitlib.inference.blend import Blend
from kitlib.inference.run import Run
from kitlib.plots.canvas import canvas, nothing, text

_MOST_CLASSES = 40


def learning_curves(runs: Sequence[Run]) -> Figure:
    """Losses, the macro AUC on held-out focal recordings, and the learning rate, by step."""
    figure, (losses, aucs, rates) = canvas(1, 3, (11, 3.2))
    for number, run in enumerate(runs):
        if run.info["history"]:
            history = run.history.astype(float).set_index("step")
            style = {"color": f"C{number}", "marker": "."}
            losses.plot(history["train_loss"], linestyle=":", **style)
            losses.plot(history["validation_loss"], **style)
            aucs.plot(history["validation_auc"], **style)
            rates.plot(history["learning_rate"], label=text(run.name), **style)
    losses.set(title="Loss: training (dotted) and held out", xlabel="step")
    aucs.set(title="Macro AUC, held-out focal recordings", xlabel="step (dashed: chance)")
    rates.set(title="Learning rate", xlabel="step")
    aucs.axhline(0.5, color="0.6", linestyle="--")
    if rates.lines:
        figure.legend(loc="outside lower center", ncols=4, fontsize=8)
    else:
        figure.suptitle("Stopped before the first validation")
    return figure


def score_against_time(blend: Blend) -> Figure:
    """A row per member: the blend's score once it is added, and the minutes that the hidden test set then needs."""
    report = blend.report
    names = [text(f"+ {member.name}" if number else member.name) for number, member in enumerate(blend.members)]
    figure, (left, right) = canvas(1, 2, (10, 1.1 + 0.35 * len(names)), sharey=True)
    scores = report["tuning_scores"]
    left.plot(scores, range(len(scores)), "o")
    for row, score in enumerate(scores):
        left.annotate(f"{score:.3f}", (score, row), (7, 0), textcoords="offset points", verticalalignment="center")
    left.margins(x=0.25)
    left.set_yticks(range(len(names)), names)
    left.set(ylim=(len(names) - 0.5, -0.5), xlabel=f"{report['metric']}, on the files that the search saw")
    left.set_title("Score as members are added" if scores else "No held-out files")
    right.bar_label(right.barh(range(len(names)), report["minutes"], 0.6), fmt="%.1f", padding=3)
    right.axvline(blend.edition.time_limit_minutes, color="C3", linestyle="--")
    right.set(title="Time for the hidden test set", xlabel="projected CPU minutes (dashed: the limit)")
    return figure


def label_mass(mass: pd.DataFrame, names: pd.Series) -> Figure:
    """`PseudoLabels.mass` for the classes that have most of it, under their `names`."""
    top = mass.loc[mass.sum(axis=1).nlargest(_MOST_CLASSES).index[::-1]]
    figure, axes = canvas(size=(9, 1.2 + 0.22 * len(top)))
    top.rename(index=names.map(text), columns=text).plot.barh(stacked=True, ax=axes, width=0.8, colormap="tab20")
    axes.set(title="Label mass by class and site (model-labelled)", xlabel="sum of soft labels", ylabel="")
    axes.legend(title="site", loc="lower right", ncols=1 + len(top.columns) // 10)
    return figure


def leaderboard(experiments: pd.DataFrame) -> Figure:
    """Each bundle's local score against the leaderboard's, from `log_experiments`."""
    scores = experiments[["local_score", "leaderboard"]].map(lambda cell: str(cell).replace(",", "."))
    scores = scores.apply(pd.to_numeric, errors="coerce").set_axis(experiments["name"]).dropna()
    if scores.empty:
        return nothing("Type leaderboard scores into experiments.csv to see them against the local ones.")
    figure, axes = canvas(size=(6, 4))
    axes.plot(scores["local_score"], scores["leaderboard"], "o")
    for name, *point in scores.itertuples():
        axes.annotate(text(name), point, (4, 6), textcoords="offset points", fontsize=8)
    axes.margins(0.25)
    axes.set(title="Does the local score point the right way?", xlabel="out of fold", ylabel="leaderboard")
    return figure
