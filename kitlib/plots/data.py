"""Pictures of a competition's tables. Each says so where the tables hold nothing for it."""

from importlib import resources

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from kitlib.competition.labels import label_matrix
from kitlib.competition.reader import Competition
from kitlib.plots.canvas import canvas, nothing, text

_MOST_NAMES = 25
_RAREST = 15
# Natural Earth's 1:110m land, which is in the public domain. tests/plots/write_land.py made the file.
_LAND = resources.files(__package__) / "land.npz"


def _bars(axes: Axes, counts: pd.Series, title: str, colours: str | list[str] = "0.6") -> None:
    bars = axes.barh(range(len(counts)), counts, tick_label=[text(name)[:40] for name in counts.index], color=colours)
    axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
    axes.set(title=title, xticks=[], ylim=(max(len(counts), 5) - 0.4, -0.6), xlim=(0, 1.2 * max(1, counts.max())))


def _counts(axes: Axes, table: pd.DataFrame, title: str) -> None:
    """A table of counts as an image, with zeros left white."""
    image = axes.imshow(table.where(table > 0), aspect="auto", cmap="YlGnBu", norm=PowerNorm(0.5, 0))
    axes.set_xticks(range(table.shape[1]), map(text, table.columns), rotation=90, fontsize=8)
    axes.set_yticks(range(len(table)), map(text, table.index), fontsize=8)
    axes.set_title(title, fontsize=10)
    axes.figure.colorbar(image, ax=axes, ticks=MaxNLocator(5, integer=True), aspect=40)


def _taxon_colours(competition: Competition) -> dict[str, str]:
    """A colour for each taxon, the largest first."""
    return {name: f"C{i}" for i, name in enumerate(competition.taxonomy["class_name"].value_counts().index)}


def class_balance(competition: Competition) -> Figure:
    """Classes per taxon, each class's recordings and labelled windows, ranked, and the rarest classes by name."""
    taxonomy = competition.taxonomy
    palette = _taxon_colours(competition)
    colours = taxonomy["class_name"].map(palette)
    labels = {
        "Recordings": competition.recordings["primary_label"],
        "Labelled windows": competition.windows["labels"].explode().dropna(),
    }
    counts = pd.DataFrame(
        {title: found.value_counts() for title, found in labels.items() if len(found)}, competition.classes
    ).fillna(0)
    columns = 1 if counts.empty else 2 + counts.shape[1]
    figure, (panels,) = canvas(1, columns, (3.8 * columns, 3.6), squeeze=False)
    _bars(panels[0], taxonomy["class_name"].value_counts(), "Classes", list(palette.values()))
    for axes, title in zip(panels[1:], counts):
        ranked = counts[title].sort_values(ascending=False)
        axes.bar(range(1, len(ranked) + 1), ranked, color=colours[ranked.index], width=1)
        axes.set(title=title, xlabel=f"classes, ranked ({(ranked == 0).sum()} have none)")
        axes.set(xlim=(0.5, len(ranked) + 0.5), yscale="symlog" if ranked.max() > 50 else "linear")
        axes.set_ylim(0, 1.2 * ranked.max() + 1)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    if not counts.empty:
        rarest = counts.sum(axis=1).nsmallest(_RAREST)
        _bars(panels[-1], rarest.rename(taxonomy["common_name"]), "The rarest", list(colours[rarest.index]))
        panels[-1].set_xlabel(" + ".join(counts).lower())
    return figure


def durations(files: pd.DataFrame) -> Figure:
    """The lengths that `scan_files` found."""
    files = files[files["seconds"] > 0]
    if files.empty:
        return nothing("Durations need the audio, and none is here.")
    figure, (panels,) = canvas(1, files["kind"].nunique(), (10, 2.8), squeeze=False)
    for axes, (kind, seconds) in zip(panels, files.groupby("kind")["seconds"]):
        axes.hist(seconds, np.geomspace(min(1, seconds.min()), max(100, 1.1 * seconds.max()), 40))
        title = f"{len(seconds):,} {kind}s: {seconds.sum() / 3600:,.1f} h, median {seconds.median():.0f} s"
        axes.set(title=title, xscale="log", xlabel="seconds", ylabel="files")
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    return figure


def sources(competition: Competition) -> Figure:
    """Ratings, and the recordists who gave the most."""
    recordings = competition.recordings
    if recordings["rating"].isna().all() and not recordings["author"].any():
        return nothing("The tables name no ratings or recordists.")
    figure, (left, right) = canvas(1, 2, (11, 3.6))
    ratings = recordings["rating"].value_counts(dropna=False).sort_index(ascending=False)[:_MOST_NAMES]
    _bars(left, ratings.rename(lambda value: "unrated" if np.isnan(value) else f"{value:g}"), "Recordings by rating")
    authors = recordings["author"].replace("", "unnamed").value_counts()
    _bars(right, authors[:12], f"{len(authors):,} recordists; these gave {authors[:12].sum() / len(recordings):.0%}")
    return figure


def places(competition: Competition) -> Figure:
    """Where the recordings were made: all of them, and a closer look at the middle 80%."""
    recordings = competition.recordings.dropna(subset=["latitude", "longitude"])
    if recordings.empty:
        return nothing("The tables have no coordinates of recordings.")
    figure, (world, close) = canvas(1, 2, (12, 4.2), width_ratios=[3, 2])
    taxa = recordings["primary_label"].map(competition.taxonomy["class_name"])
    size = np.clip(5000 / len(recordings), 2, 16)
    with _LAND.open("rb") as file:
        land = Path(**np.load(file))
    for axes in (world, close):
        axes.add_patch(PathPatch(land, facecolor="0.92", edgecolor="0.65", linewidth=0.5, zorder=0))
        for taxon, colour in _taxon_colours(competition).items():
            rows = recordings[taxa == taxon]
            axes.scatter(rows["longitude"], rows["latitude"], size, colour, alpha=0.6, linewidths=0, label=text(taxon))
        axes.set(xlabel="longitude", ylabel="latitude", aspect="equal")
        axes.grid(alpha=0.3)
    title = f"{len(recordings):,} of {len(competition.recordings):,} recordings have a place"
    world.set(title=title, xlim=(-180, 180), ylim=(-90, 90), xlabel="longitude (land: Natural Earth)")
    for dot in world.legend(loc="lower right", fontsize=8, ncols=5).legend_handles:
        dot.set_sizes([25])
    low, high = recordings[["longitude", "latitude"]].quantile([0.1, 0.9]).to_numpy()
    x, y = (low + high) / 2
    reach = 0.6 * (high - low).max() + 0.5
    close.set(title="Where most are", xlim=(x - reach, x + reach), ylim=(max(-90, y - reach), min(90, y + reach)))
    return figure


def co_occurrence(competition: Competition) -> Figure:
    """How often two classes share a label, for the classes that have the most company."""
    recordings = competition.recordings
    names = competition.taxonomy["common_name"]
    tables = {}
    together = [(first, *others) for first, others in zip(recordings["primary_label"], recordings["secondary_labels"])]
    for title, labels in {"Recordings": together, "Soundscape windows": competition.windows["labels"]}.items():
        present = label_matrix([row for row in labels if len(row) > 1], competition.classes).astype(np.float32)
        pairs = (present.T @ present) * (1 - np.eye(len(names)))
        top = np.argsort(-pairs.sum(axis=0), kind="stable")[: min(_MOST_NAMES, pairs.any(axis=0).sum())]
        if len(top):
            tables[title] = pd.DataFrame(pairs[np.ix_(top, top)], names.iloc[top], names.iloc[top])
    if not tables:
        return nothing("No label names two classes together.")
    figure, (panels,) = canvas(1, len(tables), (6.8 * len(tables), 6), squeeze=False)
    for axes, (title, table) in zip(panels, tables.items()):
        _counts(axes, table, f"{title} with both")
    return figure


def soundscape_labels(competition: Competition) -> Figure:
    """Labelled windows by site and hour, and the most frequent classes by site and by hour."""
    windows = competition.windows.merge(competition.soundscapes[["file", "site", "hour"]], on="file")
    if windows.empty:
        return nothing("No soundscape is labelled.")
    windows["site"] = windows["site"].replace("", "unknown")
    calls = windows.explode("labels", ignore_index=True).fillna({"labels": "(no call)"})
    top = calls["labels"].value_counts().index[:_MOST_NAMES]
    names = competition.taxonomy["common_name"].to_dict()
    timed = windows["hour"].notna().any()
    figure, panels = canvas(1, 2 + timed, (9 + 5 * timed, 2 + 0.13 * len(top)))
    by_site = pd.crosstab(calls["labels"], calls["site"]).loc[top]
    _counts(panels[1], by_site.rename(index=names), "Windows with a class, by site")
    if timed:
        by_hour = pd.crosstab(calls["labels"], calls["hour"]).reindex(index=top, columns=range(24))
        _counts(panels[2], by_hour.rename(index=names), "Windows with a class, by hour")
        coverage = pd.crosstab(windows["site"], windows["hour"]).reindex(columns=range(24))
        _counts(panels[0], coverage, "Labelled windows by site and hour")
        for axes in panels[::2]:
            axes.set_xticks(range(0, 24, 6), ["0 h", "6 h", "12 h", "18 h"], rotation=0)
    else:
        _bars(panels[0], windows["site"].value_counts()[:_MOST_NAMES], "Labelled windows")
    return figure
