"""The frozen split: folds.csv holds each labelled file's fold, and new files join it without moving the others."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, check_choice, listing
from kitlib.competition.folds import (
    ALWAYS_TRAIN,
    GROUPINGS,
    UNASSIGNED,
    default_grouping,
    recording_folds,
    recordist_groups,
    soundscape_folds,
    soundscape_groups,
)
from kitlib.competition.labels import unite_labels
from kitlib.competition.names import recording_id
from kitlib.competition.reader import Competition
from kitlib.files.storage import lock
from kitlib.files.tables import as_text, numbers, read_table, refuse_cells, update_table

_N_FOLDS = 10
_FEW_FOLDS = 3  # where ten would not get two recordists each


def with_folds(
    competition: Competition, n_folds: int = 0, path: Path | None = None, group_by: str = "", store: bool = True
) -> Competition:
    """The competition with a column `fold` in its `recordings` and `soundscapes`, kept in the table at `path`.

    `n_folds` and `group_by` default to those that the table began with. Each further one gets rows of its own.
    Soundscapes are stored only once they are labelled, so that a site that gets its labels late can still judge.
    """
    if path is None:
        return _assign(grouped(competition, group_by), n_folds, pd.Series())
    with lock(path):
        table = _read(path)
        rows, is_told = _parse(table, competition, group_by)
        began_by = _first(rows["group_by"], "")
        competition = grouped(competition, group_by or began_by)
        if is_told:  # only the caller knows how a team's table was split, so the table must say it from now on
            table = table.assign(group_by=rows["group_by"])
        is_teams = len(table) and "n_folds" not in table  # it holds for every recipe
        n_folds = _count_folds(rows, competition, path) if is_teams else n_folds or int(_first(rows["n_folds"], 0))
        rows = rows[rows["n_folds"].isin([0, n_folds]) & rows["group_by"].isin(["", competition.group_by])]
        known = rows.groupby("id")["fold"].first()
        split = _assign(competition, n_folds, known)
        labelled = split.soundscapes[split.soundscapes["labelled"]].rename(columns={"file": "filename"})
        files = pd.concat([split.recordings.assign(group_by=""), labelled.assign(group_by=split.group_by)])
        new = files[~files["id"].isin(known.index)].drop_duplicates("id").assign(n_folds=split.n_folds)
        columns = ["filename", "fold"] if is_teams else ["filename", "fold", "n_folds"]
        # A table without that column keeps its look, until it needs one.
        if (
            table.empty
            or "group_by" in table
            or split.group_by not in ("", began_by or default_grouping(split.soundscapes))
        ):
            columns.append("group_by")
        if store and (len(new) or is_told):
            update_table(pd.concat([table, new[columns].map(as_text)]), path, table.attrs)
    _report_lost_judges(split, path)
    return split


def grouped(competition: Competition, group_by: str = "") -> Competition:
    """The competition with its soundscapes' `group` by site, day or file. Without labels, the default stays open."""
    soundscapes = competition.soundscapes
    if group_by:
        check_choice("group_by", group_by, GROUPINGS)
    elif len(competition.windows):
        group_by = default_grouping(soundscapes)
    soundscapes = soundscapes.assign(group=soundscape_groups(soundscapes, group_by))
    return dataclasses.replace(competition, soundscapes=soundscapes, group_by=group_by)


def stored_grouping(competition: Competition, path: Path) -> str:
    """The grouping that the table at `path` began with, or else the default."""
    rows, _ = _parse(_read(path), competition)
    return _first(rows["group_by"], default_grouping(competition.soundscapes))


def stored_counts(path: Path) -> set[float]:
    """Each `n_folds` that the table at `path` has rows for. A team's table has none."""
    return set(numbers(_read(path), "n_folds").dropna())


def _first(cells: pd.Series, otherwise: Any) -> Any:
    return next(filter(None, cells), otherwise)


def _read(path: Path) -> pd.DataFrame:
    if path.exists():
        return read_table(path, ["filename", "fold"], whole=True)
    return pd.DataFrame(columns=["filename", "fold"], dtype=object)


def _parse(table: pd.DataFrame, competition: Competition, asked: str = "") -> tuple[pd.DataFrame, bool]:
    """Each row's `id`, `fold`, `n_folds` and `group_by`, and whether only the `asked` grouping explains some rows.

    `n_folds` and `group_by` are 0 and "" where the row holds for any.
    A file is known by its id, so that it keeps its fold when it moves to another species' folder.
    """
    soundscapes = competition.soundscapes
    ids = dict(zip(soundscapes["file"], soundscapes["id"]))
    refuse_cells(table, "filename", table["filename"] == "", "is empty")
    names = table["filename"].str.removeprefix("'")  # as `as_text` may have written it
    rows = pd.DataFrame({"id": names.map(lambda name: ids.get(name) or recording_id(name))})
    rows["fold"] = numbers(table, "fold")
    rows["n_folds"] = numbers(table, "n_folds").fillna(0) if "n_folds" in table else 0
    rows["group_by"] = table["group_by"].str.lower() if "group_by" in table else ""
    is_fold = rows["fold"].isin(range(ALWAYS_TRAIN, 100)) & ((rows["fold"] < rows["n_folds"]) | (rows["n_folds"] == 0))
    refuse_cells(table, "fold", ~is_fold, "is not a fold's number from 0, or -1 for always training")
    refuse_cells(table, "group_by", ~rows["group_by"].isin(["", *GROUPINGS]), "is not site, day or file")
    rows.loc[rows["id"].isin(competition.recordings["id"]), "group_by"] = ""  # a recording's fold holds for all
    unsaid = rows["id"].isin(soundscapes["id"]) & (rows["group_by"] == "")
    used_asked = False
    if len(competition.windows):
        rows.loc[unsaid, "group_by"], used_asked = _implied_grouping(rows[unsaid], soundscapes, asked)
    first_fold = rows.groupby(["id", "n_folds", "group_by"])["fold"].transform("first")
    refuse_cells(table, "filename", rows["fold"] != first_fold, "stands in two folds")
    return rows.astype({"fold": int}), used_asked


def _implied_grouping(rows: pd.DataFrame, soundscapes: pd.DataFrame, asked: str) -> tuple[str, bool]:
    """Of rows that name none: the default. If they divide its groups, the kit began by day, or a team as `asked`.

    Only in that last case is the second result true.
    """
    files = soundscapes.merge(rows[["id", "fold", "n_folds"]], on="id")

    def divides(group_by: str) -> bool:
        by_count = files.assign(group=soundscape_groups(files, group_by)).groupby("n_folds")
        return any(divided_groups(part) for _, part in by_count)

    usual = default_grouping(soundscapes)
    evident = [usual, "day"] if rows["n_folds"].any() else [usual]
    found = next((name for name in [*evident, asked] if name in GROUPINGS and not divides(name)), usual)
    return found, found not in evident


def divided_groups(soundscapes: pd.DataFrame) -> list[str]:
    """The labelled groups whose files lie in several folds."""
    counts = soundscapes.groupby("group")["fold"].nunique()
    return sorted(set(counts.index[counts > 1]) & set(soundscapes["group"][soundscapes["labelled"]]))


def whole_recordists(recordings: pd.DataFrame) -> pd.Series:
    """A mask of the recordings whose recordist lies in one fold."""
    return recordings.groupby("group")["fold"].transform("nunique") == 1


def _report_lost_judges(split: Competition, path: Path) -> None:
    """Say which files the table keeps from scoring any run, without need."""
    soundscapes = split.soundscapes
    unrecorded = set(split.classes) - set(split.recordings["primary_label"])
    teaches_alone = _labels_by_file(split).map(unrecorded.intersection).map(bool).astype(bool)
    never_held = set(soundscapes["group"][soundscapes["labelled"] & (soundscapes["fold"] == ALWAYS_TRAIN)])
    lost = never_held.difference(soundscapes["group"][teaches_alone]).union(divided_groups(soundscapes))
    if lost:
        print(
            f"{path} never holds out the whole of {listing(sorted(lost))}, so those labelled soundscapes score no run. "
            "Give each one fold there, or delete its rows, or say in `group_by` how they were split."
        )
    if divided := (~whole_recordists(split.recordings)).sum():
        print(f"{path} divides the recordists of {divided:,} focal recordings, so those score no run.")


def _labels_by_file(competition: Competition) -> pd.Series:
    """The classes in each soundscape, as tuples."""
    by_file = competition.windows.groupby("file")["labels"].agg(unite_labels).to_dict()
    soundscapes = competition.soundscapes
    return pd.Series([by_file.get(file, ()) for file in soundscapes["file"]], soundscapes.index, object)


def _count_folds(rows: pd.DataFrame, competition: Competition, path: Path) -> int:
    """Of a team's split. Rows for other files do not count."""
    used = sorted(set(rows["fold"][rows["id"].isin(competition.recordings["id"])]) - {ALWAYS_TRAIN})
    if not used:
        raise KitError(f"{path} puts no recording of {competition.folder} into a fold. Its `filename`s must be theirs.")
    if used != list(range(len(used))):
        raise KitError(f"{path} has the folds {listing(used, 12)}. Number them from 0, without gaps.")
    return len(used)


def _assign(competition: Competition, n_folds: int, known: pd.Series) -> Competition:
    def known_for(files: pd.DataFrame) -> np.ndarray:
        return files["id"].map(known).fillna(UNASSIGNED).to_numpy(int)

    recordings = competition.recordings
    n_folds = n_folds or (_FEW_FOLDS if 0 < len(set(recordist_groups(recordings))) < 2 * _N_FOLDS else _N_FOLDS)
    soundscapes = competition.soundscapes
    only_here = set(competition.classes) - set(recordings["primary_label"])
    return dataclasses.replace(
        competition,
        n_folds=n_folds,
        recordings=recordings.assign(fold=recording_folds(recordings, n_folds, known_for(recordings))),
        soundscapes=soundscapes.assign(
            fold=soundscape_folds(soundscapes, n_folds, _labels_by_file(competition), only_here, known_for(soundscapes))
        ),
    )


def with_format_1_folds(competition: Competition, n_folds: int) -> Competition:
    """The split of a run that was started before there was a folds.csv. It did not look at the soundscapes' classes."""
    split = with_folds(dataclasses.replace(competition, windows=competition.windows[:0]), n_folds)
    soundscapes = split.soundscapes if len(competition.windows) else split.soundscapes.assign(fold=ALWAYS_TRAIN)
    return dataclasses.replace(split, windows=competition.windows, soundscapes=soundscapes)
