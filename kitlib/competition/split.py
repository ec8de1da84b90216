"""The frozen split: folds.csv holds each labelled file's fold, and new files join it without moving the others."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.competition.folds import (
    ALWAYS_TRAIN,
    UNASSIGNED,
    default_grouping,
    recording_folds,
    soundscape_folds,
    soundscape_groups,
)
from kitlib.competition.labels import unite_labels
from kitlib.competition.names import recording_id
from kitlib.competition.reader import Competition
from kitlib.files.storage import lock
from kitlib.files.tables import as_text, numbers, read_table, refuse_cells, update_table


def with_folds(competition: Competition, n_folds: int, path: Path | None = None) -> Competition:
    """The competition with a column `fold` in its `recordings` and `soundscapes`, kept in the table at `path`.

    Soundscapes are stored only once they are labelled, so that a site that gets its labels late can still judge.
    """
    if path is None:
        return _assign(competition, n_folds, pd.Series())
    with lock(path):
        table = read_table(path, ["filename", "fold"], whole=True) if path.exists() else pd.DataFrame()
        known = _known_folds(table, n_folds, competition.soundscapes) if len(table) else pd.Series()
        is_teams = len(table) and "n_folds" not in table  # it holds for every recipe
        if is_teams:
            split = _assign(competition, _count_folds(known, competition, path), known)
        else:
            split = _assign(_grouped_as_stored(competition, known), n_folds, known)
        labelled = split.soundscapes[split.soundscapes["labelled"]].rename(columns={"file": "filename"})
        files = pd.concat([split.recordings, labelled])
        new = files[~files["id"].isin(known.index)].drop_duplicates("id")[["filename", "fold"]].map(as_text)
        if len(new):
            update_table(pd.concat([table, new if is_teams else new.assign(n_folds=str(n_folds))]), path, table.attrs)
    _report_lost_judges(split, path)
    return split


def _divided(soundscapes: pd.DataFrame, folds: pd.Series) -> list[str]:
    """The labelled groups whose files lie in several `folds`."""
    counts = folds.groupby(soundscapes["group"]).nunique()
    return sorted(set(counts.index[counts > 1]) & set(soundscapes["group"][soundscapes["labelled"]]))


def _grouped_as_stored(competition: Competition, known: pd.Series) -> Competition:
    """A split that began by day stays by day when further sites are labelled: its sites lie in several folds."""
    soundscapes = competition.soundscapes
    by_day = soundscapes.assign(group=soundscape_groups(soundscapes, "day"))
    folds = soundscapes["id"].map(known)
    if _divided(soundscapes, folds) and not _divided(by_day, folds):
        return dataclasses.replace(competition, soundscapes=by_day, group_by="day")
    return competition


def _report_lost_judges(split: Competition, path: Path) -> None:
    """Labelled soundscapes are scarce. Say which of them the table keeps from scoring any run, without need."""
    soundscapes = split.soundscapes
    unrecorded = set(split.classes) - set(split.recordings["primary_label"])
    teaches_alone = _labels_by_file(split).map(unrecorded.intersection).map(bool).astype(bool)
    never_held = set(soundscapes["group"][soundscapes["labelled"] & (soundscapes["fold"] == ALWAYS_TRAIN)])
    lost = never_held.difference(soundscapes["group"][teaches_alone]).union(_divided(soundscapes, soundscapes["fold"]))
    if lost:
        print(
            f"{path} never holds out the whole of {listing(sorted(lost))}, so those labelled soundscapes score no run. "
            "Give each one fold there, or delete its rows."
        )


def _labels_by_file(competition: Competition) -> pd.Series:
    """The classes in each soundscape, as tuples."""
    by_file = competition.windows.groupby("file")["labels"].agg(unite_labels).to_dict()
    soundscapes = competition.soundscapes
    return pd.Series([by_file.get(file, ()) for file in soundscapes["file"]], soundscapes.index, object)


def _count_folds(known: pd.Series, competition: Competition, path: Path) -> int:
    """Of a team's split. Rows for other files do not count."""
    used = sorted(set(known[known.index.isin(competition.recordings["id"])]) - {ALWAYS_TRAIN})
    if not used:
        raise KitError(f"{path} puts no recording of {competition.folder} into a fold. Its `filename`s must be theirs.")
    if used != list(range(len(used))):
        raise KitError(f"{path} has the folds {listing(used, 12)}. Number them from 0, without gaps.")
    return len(used)


def _known_folds(table: pd.DataFrame, n_folds: int, soundscapes: pd.DataFrame) -> pd.Series:
    """Folds by recording id, so that a file keeps its fold when it moves to another species' folder."""
    if "n_folds" in table:
        table = table[numbers(table, "n_folds").fillna(n_folds) == n_folds]
    paths = dict(zip(soundscapes["file"], soundscapes["path"]))
    names = table["filename"].str.removeprefix("'")  # as `as_text` may have written it
    folds, ids = numbers(table, "fold"), names.map(lambda name: recording_id(paths.get(name, name)))
    refuse_cells(
        table,
        "fold",
        ~folds.isin(range(ALWAYS_TRAIN, n_folds if "n_folds" in table else 100)),
        "is not a fold's number from 0, or -1 for always training",
    )
    refuse_cells(table, "filename", folds != folds.groupby(ids).transform("first"), "stands in two folds")
    return folds.astype(int).groupby(ids).first()


def _assign(competition: Competition, n_folds: int, known: pd.Series) -> Competition:
    def known_for(files: pd.DataFrame) -> np.ndarray:
        return files["id"].map(known).fillna(UNASSIGNED).to_numpy(int)

    recordings, soundscapes = competition.recordings, competition.soundscapes
    only_here = set(competition.classes) - set(recordings["primary_label"])
    return dataclasses.replace(
        competition,
        n_folds=n_folds,
        group_by=competition.group_by or (default_grouping(soundscapes) if len(competition.windows) else ""),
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
