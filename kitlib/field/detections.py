"""From the table of `kitlib.predict` to Raven selection tables and Audacity labels."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import AudioError, KitError, check_choice
from kitlib.base.settings import Share, checked
from kitlib.competition.species import ClassFinder
from kitlib.files.audio import RATE
from kitlib.files.decoders import open_audio
from kitlib.files.storage import StrPath, write_text
from kitlib.files.tables import table_text

DEFAULT_THRESHOLD = 0.5
_PLACE = ["file", "start", "end"]


def class_thresholds(thresholds: Mapping[str, float], names: Mapping[str, Sequence[str]], others: float) -> np.ndarray:
    """A threshold for each class of `names`, from those that are given by any of their names."""
    lowest = dict.fromkeys(names, checked("threshold", others, Share))
    finder = ClassFinder(names)
    given: set[str] = set()
    for name, value in thresholds.items():
        if not (codes := finder.fitting(str(name))):
            check_choice("class", name, [*names, *(other for row in names.values() for other in row if other)])
        if given.intersection(codes):
            raise KitError(f"The class {name!r} has two thresholds, under two names or spellings.")
        given.update(codes)
        lowest |= dict.fromkeys(codes, checked(f"The threshold of {name}", value, Share))
    return np.array(list(lowest.values()))


def find_detections(
    table: pd.DataFrame, threshold: float | np.ndarray = DEFAULT_THRESHOLD, merge: bool = False
) -> pd.DataFrame:
    """A row per probability of `threshold` or more: `file`, `start`, `end`, `class`, `probability`.

    `threshold` is one for all, or (classes,). With `merge`, adjoining windows of one class become one row, with
    their highest probability.
    """
    scores = table.drop(columns=_PLACE, errors="ignore")
    if not set(_PLACE) <= set(table) or not all(map(pd.api.types.is_numeric_dtype, scores.dtypes)):
        raise KitError("Detections need the table of kitlib.predict: file, start, end and a probability per class.")
    values = scores.to_numpy(float)
    rows, columns = np.nonzero(values >= threshold)
    found = table[_PLACE].iloc[rows].reset_index(drop=True)
    found["class"] = scores.columns[columns]
    found["probability"] = values[rows, columns]
    if merge:
        found = found.sort_values(["file", "class", "start"])
        begins = found["start"] != found.groupby(["file", "class"])["end"].shift()
        found = found.groupby(begins.cumsum()).agg(dict.fromkeys(found, "first") | {"end": "max", "probability": "max"})
    return found.sort_values(["file", "start", "class"], ignore_index=True)


def export_detections(
    table: pd.DataFrame,
    folder: StrPath,
    threshold: float | Mapping[str, float] | pd.Series = DEFAULT_THRESHOLD,
    *,
    names: Mapping[str, str] | pd.Series | None = None,
    merge: bool = False,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write `<file>.selections.txt` for Raven and `<file>.labels.txt` for Audacity, for every file in `table`.

    `folder` mirrors the audio's folders, from their common parent down. `threshold` is one for all classes, or some
    by code or common name, with 0.5 for the others. `names` replaces the common names that the bundle has.
    Returns a row per audio file: `file`, the number of `detections`, and the paths `raven` and `audacity`.
    """
    common = dict(table.attrs.get("names", {}) if names is None else names)
    classes = {code: [common.get(code, "")] for code in table.columns.difference(_PLACE, sort=False)}
    if isinstance(threshold, Mapping | pd.Series):
        lowest = class_thresholds(dict(threshold), classes, DEFAULT_THRESHOLD)
    else:
        lowest = class_thresholds({}, classes, threshold)
    found = find_detections(table, lowest, merge)
    exports = label_files(found, table["file"].unique(), folder, common)
    counts = found["file"].value_counts()
    write_exports({path: text for pair in exports.values() for path, text in pair.items()}, overwrite)
    rows = [(file, counts.get(file, 0), *pair) for file, pair in exports.items()]
    return pd.DataFrame(rows, columns=["file", "detections", "raven", "audacity"])


def label_files(
    found: pd.DataFrame, files: Iterable[str], folder: StrPath, names: Mapping[str, str]
) -> dict[str, dict[Path, str]]:
    """For each audio file, the paths and texts of its Raven and Audacity files."""
    sources = {file: Path(os.path.normpath(Path(file).absolute())) for file in files}
    root = os.path.commonpath([path.parent for path in sources.values()]) if sources else ""
    selections = _selections(found, sources, names)
    # One table for all files is cut into lines: pandas takes a millisecond for each table that it writes.
    header, *raven = table_text(selections, "\t").split("\n")
    shown = selections[["Begin Time (s)", "End Time (s)", "Common Name"]].assign(probability=found["probability"])
    audacity = ["{}\t{}\t{} ({:.2f})\n".format(*row) for row in shown.itertuples(index=False)]
    rows_of = found.groupby("file").indices
    folder = Path(folder).expanduser()
    exports = {}
    for file, source in sources.items():
        rows = rows_of.get(file, [])
        name = source.relative_to(root)
        exports[file] = {
            folder / f"{name}.selections.txt": "\n".join([header, *(raven[row] for row in rows), ""]),
            folder / f"{name}.labels.txt": "".join(audacity[row] for row in rows),
        }
    return exports


def _selections(found: pd.DataFrame, sources: Mapping[str, Path], names: Mapping[str, str]) -> pd.DataFrame:
    """Raven's columns for each detection."""
    starts = _for_each(found["start"], _exactly)
    return pd.DataFrame(
        {
            "Selection": found.groupby("file").cumcount() + 1,
            "View": "Spectrogram 1",
            "Channel": 1,
            "Begin Time (s)": starts,
            "End Time (s)": _for_each(found["end"], _exactly),
            "Low Freq (Hz)": 0,  # the model does not say where in frequency a call is
            "High Freq (Hz)": _for_each(found["file"], _highest_frequency),
            "Begin Path": _for_each(found["file"], lambda file: _one_line(sources[file])),
            "File Offset (s)": starts,
            "Species Code": _for_each(found["class"], _one_line),
            "Common Name": _for_each(found["class"], lambda code: _one_line(names.get(code, code))),
            "Confidence": found["probability"].round(4),
        }
    )


def _for_each(column: pd.Series, function: Callable) -> pd.Series:
    """`function` of each cell, called once for each distinct one."""
    return column.map(functools.cache(function))


def _exactly(seconds: float) -> str:
    return np.format_float_positional(seconds, trim="0")


def write_exports(texts: Mapping[Path, str], overwrite: bool) -> None:
    """Write the files, unless one would replace another text. So a killed export goes on, and edits are safe."""
    new = [
        path for path, text in texts.items() if not path.exists() or path.read_bytes() != text.encode(errors="replace")
    ]
    if not overwrite and (taken := next(filter(Path.exists, new), None)):
        raise KitError(
            f"{taken} exists, and may hold your edits. Choose another folder, or pass overwrite=True (--overwrite)."
        )
    for path in new:
        write_text(path, texts[path])


def _highest_frequency(path: str) -> int:
    """In Hz: the highest that both the file and the model have."""
    with contextlib.suppress(AudioError), open_audio(path) as file:  # a table may outlive its audio
        return min(file.rate, RATE) // 2
    return RATE // 2


def _one_line(name: object) -> str:
    """Neither program knows quoting, so a tab or a line break would start another cell."""
    return re.sub(r"[\t\r\n]", " ", str(name)).encode(errors="replace").decode()
