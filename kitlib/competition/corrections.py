"""Corrections: a table that relabels, drops, weighs or cuts training recordings. The audio is never changed."""

import dataclasses
import math

import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.competition.downloads import class_by_any_name
from kitlib.competition.folds import keep_classes_in_training
from kitlib.competition.names import recording_id
from kitlib.competition.reader import Competition
from kitlib.files.annotations import free_stretches
from kitlib.files.audio import duration
from kitlib.files.storage import StrPath
from kitlib.files.tables import numbers, read_table, refuse_cells, seconds

ACTIONS = ["primary_label", "drop", "weight", "cut_start", "cut_end"]
_SHORTEST_S = 1
_YES, _NO = ("yes", "y", "x", "true", "1", "drop"), ("", "no", "n", "false", "0")


def with_corrections(competition: Competition, path: StrPath) -> Competition:
    """A competition `with_folds`, changed as the table says: `filename`, and any of the columns `ACTIONS`.

    Its `recordings` gain the columns `weight` and `stretches`: the (start, end) in seconds that the cuts leave, if any.
    """
    table, recordings = read_table(path, ["filename"]), competition.recordings.copy()
    if not set(ACTIONS) & set(table.columns):
        raise KitError(f"{path} corrects nothing: it has none of the columns {listing(ACTIONS)}.")
    table = table.assign(**{name: "" for name in ACTIONS if name not in table})
    labels, drops, weights = (
        class_by_any_name(competition)(table["primary_label"]),
        table["drop"].str.lower(),
        numbers(table, "weight"),
    )
    refuse_cells(table, "primary_label", (labels == "") & (table["primary_label"] != ""), "is not one of the classes")
    refuse_cells(table, "drop", ~drops.isin([*_YES, *_NO]), "is neither yes nor no")
    refuse_cells(table, "weight", weights < 0, "is below 0")
    starts, ends = (seconds(table[table[name] != ""], name).reindex(table.index) for name in ("cut_start", "cut_end"))
    refuse_cells(table, "cut_end", ends <= starts.fillna(0), "is not after cut_start")
    rows = _rows_named(table, recordings)

    def by_recording(name: str, values: pd.Series) -> pd.Series:
        own = rows.to_frame("row").join(values.rename("value")).dropna()
        refuse_cells(
            table, name, own["value"] != own.groupby("row")["value"].transform("first"), "contradicts an earlier line"
        )
        return own.groupby("row")["value"].first().reindex(recordings.index)

    recordings["primary_label"] = by_recording("primary_label", labels.where(labels != "")).fillna(
        recordings["primary_label"]
    )
    recordings["weight"] = by_recording("weight", weights).astype(float).fillna(1)
    cuts = [list[tuple[float, float]]() for _ in recordings.index]
    stretches = pd.DataFrame({"start": starts, "end": ends}).dropna(how="all").fillna({"start": 0, "end": math.inf})
    for start, end, row in stretches.join(rows.rename("row")).itertuples(index=False):
        cuts[row].append((start, end))
    kept = (
        recordings.assign(stretches=list(map(_left_by, cuts, recordings["path"])))
        .drop(rows[table.index[drops.isin(_YES)]])
        .reset_index(drop=True)
    )
    folds = keep_classes_in_training(kept["fold"].to_numpy(), kept["group"], kept["primary_label"])
    return dataclasses.replace(competition, recordings=kept.assign(fold=folds))


def _left_by(cuts: list[tuple[float, float]], path: str) -> list[tuple[float, float]]:
    """Slivers between cuts are no examples."""
    left = free_stretches(cuts, duration(path)) if cuts else [(0.0, math.inf)]
    return [(start, end) for start, end in left if end - start >= _SHORTEST_S]


def _rows_named(table: pd.DataFrame, recordings: pd.DataFrame) -> pd.Series:
    """By line, the rows of `recordings` that it names: by folder and file if that is given, else all of that id."""
    by_name, by_id = (recordings.groupby(recordings[name].str.casefold()).groups for name in ("filename", "id"))
    names = table["filename"].str.casefold().str.replace("\\", "/")
    rows = pd.Series(
        [list(by_name.get("/".join(name.split("/")[-2:]), by_id.get(recording_id(name), []))) for name in names],
        table.index,
        object,
    )
    refuse_cells(table, "filename", rows.map(len) == 0, "is not one of the training recordings")
    return rows.explode().astype(int)
