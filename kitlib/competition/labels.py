"""Labels as they are written in tables, and the soundscapes that they describe."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import listing
from kitlib.competition.annotated import annotated_windows
from kitlib.competition.editions import Edition
from kitlib.competition.names import parse_soundscape_name, recording_id
from kitlib.files import audio
from kitlib.files.storage import relative_name
from kitlib.files.tables import folded, read_table, refuse_cells, seconds


def class_spelling(classes: Sequence[str]) -> Callable[[str], str]:
    """A function from a name in any letter case or Unicode form to its spelling in `classes`. Others stay."""
    exact, by_fold = set(classes), {folded(name): name for name in classes}
    return lambda name: name if name in exact else by_fold.get(folded(name), name)


def parse_labels(cells: Iterable[str], classes: Sequence[str]) -> list[tuple[str, ...]]:
    """Cells such as `['a', 'b']`, `a;b`, `a b`, `['']` or `nocall` as tuples of names, each name once."""
    spell, known, cells, parsed = class_spelling(classes), set(classes), list(cells), {}
    for cell in set(cells):
        parts = [part.strip().strip("'\" ‘’“”") for part in re.split(r"[\[\];,|]", cell)]
        words = [word for part in parts for word in ([part] if spell(part) in known else part.split())]
        parsed[cell] = tuple(dict.fromkeys(spell(word) for word in words if word.lower() != "nocall"))
    return [parsed[cell] for cell in cells]


def unite_labels(rows: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """The names in any of `rows`, each once."""
    return tuple(dict.fromkeys(name for row in rows for name in row))


def label_matrix(labels: Iterable[Sequence[str]], classes: Sequence[str]) -> np.ndarray:
    """Tuples of names as a boolean (rows, classes) array. Names outside `classes` are left out."""
    rows, column = list(labels), {name: index for index, name in enumerate(classes)}
    matrix = np.zeros((len(rows), len(classes)), bool)
    for row, names in enumerate(rows):
        matrix[row, [column[name] for name in names if name in column]] = True
    return matrix


def read_windows(
    folder: Path, edition: Edition, taxonomy: pd.DataFrame, files: list[str], notes: list[str]
) -> pd.DataFrame:
    """The labelled windows: `file`, `start`, `end` (seconds) and `labels`, which is empty for no call.

    They come from the edition's table of labels, and from the tables that lie beside the soundscapes `files`.
    """
    path, classes = folder / edition.labels_table, list(taxonomy.index)
    listed = _united(pd.DataFrame(columns=["file", "start", "end", "labels"]))
    if path.exists():
        listed = _listed_windows(path, edition, classes, files, notes)
    annotated = annotated_windows(folder / edition.soundscape_dir, taxonomy, edition.window_s, notes)
    windows = _united(pd.concat([listed, annotated])) if len(annotated) else listed
    if foreign := sorted({name for labels in windows["labels"] for name in labels} - set(classes)):
        notes.append(f"Soundscape labels outside the class list cannot be predicted: {listing(foreign)}.")
    return windows


def _united(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.astype({"start": float, "end": float})
    return rows.groupby(["file", "start", "end"])["labels"].agg(unite_labels).reset_index()


def _listed_windows(
    path: Path, edition: Edition, classes: list[str], files: list[str], notes: list[str]
) -> pd.DataFrame:
    if edition.form == "labels":
        table = read_table(path, ["site", "audio_id", "seconds", "birds"])
        refuse_cells(table, "birds", table["birds"] == "", "is empty. Write nocall for a window with no call")
        ids = table["audio_id"].str.replace(r"[.,]0+$", "", regex=True)  # whole numbers that went through floats
        names, cells, end = ids + "_" + table["site"], table["birds"], seconds(table, "seconds")
        start = end - edition.window_s
        refuse_cells(table, "seconds", start < 0, f"is not the end of a {edition.window_s:g} s window")
        on_disk = {folded("_".join(Path(file).stem.split("_")[:2])): file for file in files}
    else:
        table = read_table(path, ["filename", "start", "end", "primary_label"])
        names, cells = table["filename"], table["primary_label"]
        start, end = seconds(table, "start"), seconds(table, "end")
        refuse_cells(table, "end", end <= start, "is not after its start")
        on_disk = {folded(key): file for file in files for key in (file, Path(file).stem)}
    names = [relative_name(name, f"{path}, line {line}") for line, name in names.items()]
    rows = pd.DataFrame({"file": [on_disk.get(folded(name), name) for name in names], "start": start, "end": end})
    rows["labels"] = parse_labels(cells, classes)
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
        (file, str(folder / file), recording_id(folder / file), *parse_soundscape_name(file), file in labelled)
        for file in sorted({*files, *labelled})
    ]
    return pd.DataFrame(rows, columns=["file", "path", "id", "site", "day", "hour", "labelled"]).astype(
        {"labelled": bool}
    )
