"""The frozen split: folds.csv holds every file's fold, and new files join it without moving the others."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.competition.folds import ALWAYS_TRAIN, ANY_FOCAL, UNASSIGNED, recording_folds, soundscape_folds
from kitlib.competition.labels import unite_labels
from kitlib.competition.names import recording_id
from kitlib.competition.reader import Competition
from kitlib.files.audio import audio_in
from kitlib.files.storage import lock
from kitlib.files.tables import as_text, numbers, read_table, refuse_cells, update_table


def with_folds(competition: Competition, n_folds: int, path: Path | None = None) -> Competition:
    """The competition with a column `fold` in its `recordings` and `soundscapes`, kept in the table at `path`."""
    if path is None:
        return _assign(competition, n_folds, pd.Series())
    with lock(path):
        table = read_table(path, ["filename", "fold"], whole=True) if path.exists() else pd.DataFrame()
        known = _known_folds(table, n_folds, competition.soundscapes) if len(table) else pd.Series()
        is_own = len(table) and "n_folds" not in table  # a team's split holds for every recipe
        split = _assign(competition, _count_folds(known, competition, path) if is_own else n_folds, known)
        files = pd.concat([split.recordings, split.soundscapes.rename(columns={"file": "filename"})])
        new = files[~files["id"].isin(known.index)].drop_duplicates("id")[["filename", "fold"]]
        if len(new):
            new = new.map(as_text).assign(**{} if is_own else {"n_folds": str(n_folds)})
            update_table(pd.concat([table, new]), path, table.attrs)
    return split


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
    by_file = competition.windows.groupby("file")["labels"].agg(unite_labels).to_dict()
    labels = pd.Series([by_file.get(file, ()) for file in soundscapes["file"]], soundscapes.index, object)
    only_here = set(competition.classes) - set(recordings["primary_label"])
    return dataclasses.replace(
        competition,
        n_folds=n_folds,
        recordings=recordings.assign(fold=recording_folds(recordings, n_folds, known_for(recordings))),
        soundscapes=soundscapes.assign(
            fold=soundscape_folds(soundscapes, n_folds, labels, only_here, known_for(soundscapes))
        ),
    )


def with_format_1_folds(competition: Competition, n_folds: int) -> Competition:
    """The split of a run that was started before there was a folds.csv. It did not look at the soundscapes' classes."""
    split = with_folds(dataclasses.replace(competition, windows=competition.windows[:0]), n_folds)
    soundscapes = split.soundscapes if len(competition.windows) else split.soundscapes.assign(fold=ALWAYS_TRAIN)
    return dataclasses.replace(split, windows=competition.windows, soundscapes=soundscapes)


def declared_ids(seen: str | Iterable[str], competition: Competition) -> frozenset[str]:
    """The recordings that outside weights were trained on: by file name, as a folder, or "focal" for all of those."""
    names = [str(name) for name in ([seen] if isinstance(seen, str | int | Path) else seen)]
    files = [file for name in names for file in (audio_in(name) if "/" in name and Path(name).is_dir() else [name])]
    ids = frozenset(ANY_FOCAL if file == "focal" else recording_id(file) for file in files)
    if names and ids.isdisjoint([ANY_FOCAL, *competition.recordings["id"], *competition.soundscapes["id"]]):
        raise KitError(f"`seen` names no recording of {competition.folder}: {listing(sorted(names))}.")
    return ids
