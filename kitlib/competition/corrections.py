"""Corrections: a table that relabels, drops, weighs or cuts training recordings. The audio is never changed."""

import dataclasses
import math
import os
import re
from pathlib import Path, PureWindowsPath

import pandas as pd

from kitlib.base.errors import KitError, check_choice, listing
from kitlib.competition.folds import keep_classes_in_training
from kitlib.competition.names import recording_id
from kitlib.competition.reader import Competition
from kitlib.competition.species import ClassFinder
from kitlib.files.annotations import free_stretches
from kitlib.files.audio import duration
from kitlib.files.storage import StrPath, file_digest
from kitlib.files.tables import folded, numbers, read_table, refuse_cells, seconds

ACTIONS = ["primary_label", "drop", "weight", "cut_start", "cut_end"]
_REMARKS = re.compile(r"labelled_as|probability|(note|comment|remark|reason)s?")  # the first two are 06_review's
_CATALOGUED = re.compile(r"(XC|iNat|CSA)\d+", re.IGNORECASE)
_SHORTEST_S = 1
_YES, _NO = ("yes", "y", "x", "true", "1", "drop"), ("", "no", "n", "false", "0")


def with_corrections(competition: Competition, path: StrPath) -> Competition:
    """A competition `with_folds`, changed as the table says: `filename`, and any of the columns `ACTIONS`.

    Its `recordings` gain the columns `weight` and `stretches`: the (start, end) in seconds that the cuts leave, if any.
    """
    table = _read(path)
    recordings = competition.recordings.copy()
    labels = table["primary_label"].map(ClassFinder(competition.names).find)
    drops = table["drop"].str.lower()
    weights = numbers(table, "weight")
    refuse_cells(table, "primary_label", (labels == "") & (table["primary_label"] != ""), "is not one of the classes")
    refuse_cells(table, "drop", ~drops.isin([*_YES, *_NO]), "is neither yes nor no")
    refuse_cells(table, "weight", weights < 0, "is below 0")
    starts, ends = (seconds(table[table[name] != ""], name).reindex(table.index) for name in ("cut_start", "cut_end"))
    refuse_cells(table, "cut_end", ends <= starts.fillna(0), "is not after cut_start")
    rows = _rows_named(table, competition)

    def by_recording(name: str, values: pd.Series) -> pd.Series:
        given = rows.to_frame("row").join(values.rename("value")).dropna()
        by_row = given.groupby("row")["value"]
        refuse_cells(table, name, given["value"] != by_row.transform("first"), "contradicts an earlier line")
        return by_row.first().reindex(recordings.index)

    recordings["primary_label"] = by_recording("primary_label", labels.where(labels != "")).fillna(
        recordings["primary_label"]
    )
    recordings["weight"] = by_recording("weight", weights).astype(float).fillna(1)
    cuts = [list[tuple[float, float]]() for _ in recordings.index]
    stretches = pd.DataFrame({"start": starts, "end": ends}).dropna(how="all").fillna({"start": 0, "end": math.inf})
    for line, start, end, row in stretches.join(rows.rename("row")).itertuples():
        if start >= (length := duration(recordings["path"][row])):
            raise KitError(
                f"{path}, line {line}: the cut starts at {start:g} s, but its recording ends at {length:g} s."
            )
        cuts[row].append((start, end))
    kept = (
        recordings.assign(stretches=list(map(_left_by, cuts, recordings["path"])))
        .drop(rows[table.index[drops.isin(_YES)]])
        .reset_index(drop=True)
    )
    folds = keep_classes_in_training(kept["fold"].to_numpy(), kept["group"], kept["primary_label"])
    return dataclasses.replace(competition, recordings=kept.assign(fold=folds))


def _read(path: StrPath) -> pd.DataFrame:
    """The table, with all of `ACTIONS`."""
    table = read_table(path, ["filename"])
    try:
        for column in table.columns.drop("filename"):
            if not _REMARKS.fullmatch(column):
                check_choice("column", column, ACTIONS)
    except KitError as error:
        raise KitError(f"{path} has a column that corrects nothing. {error} Remarks go in a column 'note'.") from None
    if not set(ACTIONS) & set(table.columns):
        raise KitError(f"{path} corrects nothing: it has none of the columns {listing(ACTIONS)}.")
    return table.assign(**{name: "" for name in ACTIONS if name not in table})


def _left_by(cuts: list[tuple[float, float]], path: str) -> list[tuple[float, float]]:
    """Slivers between cuts are no examples."""
    left = free_stretches(cuts, duration(path)) if cuts else [(0.0, math.inf)]
    return [(start, end) for start, end in left if end - start >= _SHORTEST_S]


def _rows_named(table: pd.DataFrame, competition: Competition) -> pd.Series:
    """By line, the rows of `recordings` that it names. Several must be copies of one recording."""
    recordings = competition.recordings
    by_stem = recordings.groupby(recordings["path"].map(_stem)).groups
    audio_dir = competition.folder / competition.edition.audio_dir
    rows = pd.Series([[]] * len(table), table.index, object)
    for line, name in table["filename"].items():
        paths = _fitting(name, recordings["path"][by_stem.get(_stem(name), [])], audio_dir)
        if len(paths) > 1 and not _CATALOGUED.fullmatch(_stem(name)) and paths.map(_content).nunique() > 1:
            place = f"{table.attrs['path']}, line {line}"
            raise KitError(f"{place}: filename {name!r} is ambiguous. Give its path, which is one of {listing(paths)}.")
        rows[line] = list(paths.index)
    refuse_cells(table, "filename", rows.map(len) == 0, "is not one of the training recordings")
    return rows.explode().astype(int)


def _stem(path: str) -> str:
    return folded(recording_id(PureWindowsPath(path).name))


def _content(path: str) -> str:
    return file_digest(path) if Path(path).is_file() else path


def _fitting(name: str, paths: pd.Series, audio_dir: Path) -> pd.Series:
    """Those of `paths`, which all have the stem of `name`, that it can mean."""
    given = Path(os.path.normpath(name.replace("\\", "/")))
    is_absolute = bool(PureWindowsPath(name).root) or name.startswith("~/")

    def fits(path: Path) -> tuple[bool, bool, bool]:
        """Whether it is that very file, lies in those folders, and has that suffix."""
        very = [len(given.parts) > 1 and path.resolve() == (base / given).resolve() for base in (audio_dir, Path())]
        in_folders = _ends_with(path.parent, given.parent)
        if is_absolute and not given.parent.exists() and path.is_relative_to(audio_dir):  # from another machine
            in_folders = _ends_with(given.parent, path.parent.relative_to(audio_dir))
        return any(very), in_folders, folded(path.name) == folded(given.name)

    fit = [fits(Path(path)) for path in paths]
    return paths.loc[[found == max(fit) and any(found[:2]) for found in fit]]


def _ends_with(folder: Path, ending: Path) -> bool:
    return not ending.parts or f"/{folded(folder.as_posix())}".endswith(f"/{folded(ending.as_posix())}")
