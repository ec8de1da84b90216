"""Labels as they are written in tables, and the soundscapes that they describe."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import listing
from kitlib.competition.annotated import annotated_windows
from kitlib.competition.editions import EDITIONS, Edition
from kitlib.competition.names import parse_soundscape_name, soundscape_id
from kitlib.competition.species import ClassFinder
from kitlib.files import audio
from kitlib.files.annotations import length_of
from kitlib.files.storage import relative_name
from kitlib.files.tables import folded, refuse_cells, seconds

_MANY_FILES = 10


def parse_labels(cells: Iterable[str], finder: ClassFinder) -> list[tuple[str, ...]]:
    """Cells such as `['a', 'b']`, `a;b`, `a b`, `['']` or `nocall` as tuples of names, each name once."""
    by_code = ClassFinder(dict.fromkeys(finder.classes, ()))  # the "Blackbird" of "Rusty Blackbird" is no class

    @cache
    def parse(cell: str) -> tuple[str, ...]:
        names: list[str] = []
        for part in re.split(r"[\[\];,|]", cell):
            words = part.strip().strip("'\" ‘’“”")
            names += [code] if (code := finder.find(words)) else map(by_code.spell, words.split())
        return tuple(dict.fromkeys(name for name in names if name.lower() != "nocall"))

    return list(map(parse, cells))


def unite_labels(rows: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """The names in any of `rows`, each once."""
    return tuple(dict.fromkeys(name for row in rows for name in row))


def label_matrix(labels: Iterable[Sequence[str]], classes: Sequence[str]) -> np.ndarray:
    """Tuples of names as a boolean (rows, classes) array. Names outside `classes` are left out."""
    rows = list(labels)
    column = {name: index for index, name in enumerate(classes)}
    matrix = np.zeros((len(rows), len(classes)), bool)
    for row, names in enumerate(rows):
        matrix[row, [column[name] for name in names if name in column]] = True
    return matrix


def read_windows(
    folder: Path, edition: Edition, table: pd.DataFrame | None, finder: ClassFinder, files: list[str], notes: list[str]
) -> pd.DataFrame:
    """The labelled windows: `file`, `start`, `end` (seconds) and `labels`, which is empty for no call.

    They come from the edition's `table` of labels, and from the tables that lie beside the soundscapes `files`.
    """
    path = folder / edition.labels_table
    soundscapes = folder / edition.soundscape_dir
    windows = _united(pd.DataFrame(columns=["file", "start", "end", "labels"]))
    if table is not None:
        windows = _listed_windows(path, table, edition, finder, files, notes)
    grid_s = label_grid(windows, edition.window_s)
    if grid_s != edition.window_s:
        notes.append(
            f"{path.name}: a row of {grid_s:g} s does not tell what is in a window of {edition.window_s:g} s. "
            f"Runs learn from whole rows and are scored on them, and submit {edition.window_s:g} s windows."
        )
    annotated = annotated_windows(soundscapes, edition.replace(window_s=grid_s), finder, notes)
    if len(annotated):
        windows = _united(pd.concat([windows, annotated]))
    lengths = {file: length_of(soundscapes / file) for file in set(files) & set(windows["file"])}
    late = windows["start"] >= windows["file"].map(lengths).astype(float)
    if late.any():
        names = listing(windows["file"][late].unique())
        notes.append(f"{late.sum()} labelled windows lie past the end of their audio, and are not used: {names}.")
        windows = windows[~late].reset_index(drop=True)
    if foreign := sorted({name for labels in windows["labels"] for name in labels} - set(finder.classes)):
        notes.append(f"Soundscape labels outside the class list cannot be predicted: {listing(foreign)}.")
    return windows


def label_grid(rows: pd.DataFrame, window_s: float) -> float:
    """`window_s` if the usual label row is such a window or a whole fraction of one, and else that row's length."""
    usual_s = float(max((rows["end"] - rows["start"]).round(6).mode(), default=window_s))
    return window_s if window_s % usual_s == 0 else usual_s


def _united(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.astype({"start": float, "end": float})
    return rows.groupby(["file", "start", "end"])["labels"].agg(unite_labels).reset_index()


def _listed_windows(
    path: Path, table: pd.DataFrame, edition: Edition, finder: ClassFinder, files: list[str], notes: list[str]
) -> pd.DataFrame:
    if "seconds" in edition.label_columns:
        refuse_cells(table, "birds", table["birds"] == "", "is empty. Write nocall for a window with no call")
        ids = table["audio_id"].str.replace(r"[.,]0+$", "", regex=True)  # whole numbers that went through floats
        names = ids + "_" + table["site"]
        cells = table["birds"]
        end = seconds(table, "seconds")
        row_s = edition.window_s if (end % edition.window_s == 0).all() else EDITIONS[2021].window_s
        start = end - row_s
        refuse_cells(table, "seconds", start < 0, f"is not the end of a {row_s:g} s window")
        on_disk = {folded("_".join(Path(file).stem.split("_")[:2])): file for file in files}
    else:
        names = table["filename"]
        cells = table["primary_label"]
        start = seconds(table, "start")
        end = seconds(table, "end")
        refuse_cells(table, "end", end <= start, "is not after its start")
        on_disk = {folded(key): file for file in files for key in (file, Path(file).stem)}
    names = [relative_name(name, f"{path}, line {line}") for line, name in names.items()]
    file = pd.Series([on_disk.get(folded(name), name) for name in names], table.index, object)
    rows = pd.DataFrame({"file": file, "start": start, "end": end})
    rows["labels"] = pd.Series(parse_labels(cells, finder), rows.index, object)
    windows = _united(rows)

    if len(windows) < len(rows):
        notes.append(f"{path.name}: {len(rows) - len(windows)} rows repeat a window; each window counts once.")
    if files and (absent := sorted(set(windows["file"]) - set(files))):
        notes.append(f"{path.name}: {len(absent)} files are not in {edition.soundscape_dir}/: {listing(absent)}.")
    counts = windows["file"].value_counts()
    if partial := int((counts < counts.max()).sum()):
        notes.append(f"{path.name}: {partial} files have fewer rows than others; a window without a row is unknown.")
    return windows


def audio_names(folder: Path) -> list[str]:
    """The audio below `folder`, by relative name."""
    return [path.relative_to(folder).as_posix() for path in audio.audio_in(folder)]


def describe_soundscapes(folder: Path, files: list[str], windows: pd.DataFrame) -> pd.DataFrame:
    """One row per soundscape, on disk or only in the labels, with the columns that `Competition` describes."""
    labelled = set(windows["file"])
    rows = [
        (file, str(folder / file), soundscape_id(file), *parse_soundscape_name(file), file in labelled)
        for file in sorted({*files, *labelled})
    ]
    table = pd.DataFrame(rows, columns=["file", "path", "id", "site", "day", "hour", "labelled"])
    sites = table["site"]
    if len(sites) >= _MANY_FILES and sites.is_unique and sites.str.isdigit().all():
        table["site"] = ""  # these numbers count the files
    return table.astype({"labelled": bool})
