"""From the table of `kitlib.predict` to Raven selection tables and Audacity labels."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError
from kitlib.base.settings import Share, checked
from kitlib.files.audio import RATE
from kitlib.files.storage import StrPath, atomic_file
from kitlib.files.tables import write_table

_PLACE = ["file", "start", "end"]


def find_detections(table: pd.DataFrame, threshold: float = 0.5, merge: bool = False) -> pd.DataFrame:
    """A row per probability of `threshold` or more: `file`, `start`, `end`, `class`, `probability`.

    With `merge`, adjoining windows of one class become one row, with their highest probability.
    """
    threshold = checked("threshold", threshold, Share)
    scores = table.drop(columns=_PLACE, errors="ignore")
    if not set(_PLACE) <= set(table) or not all(map(pd.api.types.is_numeric_dtype, scores.dtypes)):
        raise KitError("Detections need the table of kitlib.predict: file, start, end and a probability per class.")
    values = scores.to_numpy(float)
    rows, columns = np.nonzero(values >= threshold)
    found = table[_PLACE].iloc[rows].reset_index(drop=True)
    found["class"], found["probability"] = scores.columns[columns], values[rows, columns]
    if merge:
        found = found.sort_values(["file", "class", "start"])
        begins = found["start"] != found.groupby(["file", "class"])["end"].shift()
        found = found.groupby(begins.cumsum()).agg(dict.fromkeys(found, "first") | {"end": "max", "probability": "max"})
    return found.sort_values(["file", "start", "class"], ignore_index=True)


def export_detections(
    table: pd.DataFrame,
    folder: StrPath,
    threshold: float = 0.5,
    *,
    names: Mapping[str, str] | pd.Series | None = None,
    merge: bool = False,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Write `<file>.selections.txt` for Raven and `<file>.labels.txt` for Audacity, for every file in `table`.

    `folder` mirrors the audio's folders, from their common parent down. `names` gives the classes' common names.
    Returns a row per audio file: `file`, the number of `detections`, and the paths `raven` and `audacity`.
    """
    found, common = find_detections(table, threshold, merge), dict({} if names is None else names)
    sources = {file: Path(os.path.normpath(Path(file).absolute())) for file in table["file"].unique()}
    root = os.path.commonpath([path.parent for path in sources.values()]) if sources else ""
    stems = {file: Path(folder).expanduser() / path.relative_to(root) for file, path in sources.items()}
    targets = {file: (Path(f"{stem}.selections.txt"), Path(f"{stem}.labels.txt")) for file, stem in stems.items()}
    for path in (path for pair in targets.values() for path in pair):
        if path.exists() and not overwrite:
            raise KitError(f"{path} exists, and may hold your edits. Choose another folder, or pass overwrite=True.")

    found["name"] = [_one_line(common.get(code, code)) for code in found["class"]]
    rows_of, written = found.groupby("file").indices, []
    for file, (raven, audacity) in targets.items():
        own = found.iloc[rows_of.get(file, [])]
        starts, ends = ([np.format_float_positional(time, trim="0") for time in own[side]] for side in _PLACE[1:])
        selections = {
            "Selection": range(1, len(own) + 1),
            "View": "Spectrogram 1",
            "Channel": 1,
            "Begin Time (s)": starts,
            "End Time (s)": ends,
            "Low Freq (Hz)": 0,  # the model does not say where in frequency a call is
            "High Freq (Hz)": RATE // 2,
            "Begin Path": _one_line(sources[file]),
            "File Offset (s)": starts,
            "Species Code": [_one_line(code) for code in own["class"]],
            "Common Name": list(own["name"]),
            "Confidence": list(own["probability"].round(4)),
        }
        write_table(pd.DataFrame(selections), raven, "\t")
        lines = map("{}\t{}\t{} ({:.2f})\n".format, starts, ends, own["name"], own["probability"])
        with atomic_file(audacity) as scratch:
            scratch.write_text("".join(lines), encoding="utf-8")
        written.append((file, len(own), raven, audacity))
    return pd.DataFrame(written, columns=["file", "detections", "raven", "audacity"])


def _one_line(name: object) -> str:
    """Neither program knows quoting, so a tab or a line break would start another cell."""
    return re.sub(r"[\t\r\n]", " ", str(name)).encode(errors="replace").decode()
