"""From the calls that people marked in their own soundscapes to labelled windows."""

import re
from collections import defaultdict
from pathlib import Path

import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.files import audio
from kitlib.files.annotations import find_calls
from kitlib.files.tables import folded

BACKGROUND_NAMES = ("noise", "background", "other", "silence")  # BirdNET's non-event classes
_NO_CALL, _UNNAMED = "nocall", ""
_LEAST_OVERLAP_S = 0.25  # or half of a shorter call
_LEAST_COVER = 0.9  # of a window, by a selection that says it has no call


def annotated_windows(folder: Path, taxonomy: pd.DataFrame, window_s: float, notes: list[str]) -> pd.DataFrame:
    """The windows that the tables among a folder's soundscapes label: `file`, `start`, `end` (seconds), `labels`.

    A window that no selection reaches is unknown and has no row, and so is one with a call that nobody named.
    """
    files, codes = audio.files_in(folder), _codes_by_name(taxonomy)
    annotated = find_calls([path for path in files if audio.is_audio(path.name)], files)
    labels = defaultdict[tuple[str, int], list[str]](list)
    for recording, tables in annotated.items():
        for table, calls in tables.items():
            for line, start, end, names in calls[["start", "end", "names"]].itertuples():
                own = _classes(names, codes, f"{table}, line {line}")
                for window in _reached(start, end, window_s, own == [_NO_CALL]):
                    labels[recording.relative_to(folder).as_posix(), window] += own
    rows = [
        (file, window * window_s, (window + 1) * window_s, tuple(name for name in own if name != _NO_CALL))
        for (file, window), own in labels.items()
        if _UNNAMED not in own
    ]
    if annotated:
        unnamed = f", and {len(labels) - len(rows)} more hold a call with no name" * (len(rows) < len(labels))
        notes.append(f"{folder.name}/: the tables beside {len(annotated)} files label {len(rows)} windows{unnamed}.")
    return pd.DataFrame(rows, columns=["file", "start", "end", "labels"])


def _reached(start: float, end: float, window_s: float, no_call: bool) -> list[int]:
    """The numbers of the windows that a selection speaks for."""
    least = _LEAST_COVER * window_s if no_call else min(_LEAST_OVERLAP_S, (end - start) / 2)
    touched = range(int(start // window_s), int(end // window_s) + 1)
    return [window for window in touched if min(end, (window + 1) * window_s) - max(start, window * window_s) >= least]


def _codes_by_name(taxonomy: pd.DataFrame) -> dict[str, str]:
    codes = dict.fromkeys([_NO_CALL, "no call", *BACKGROUND_NAMES], _NO_CALL)
    for names in (taxonomy["common_name"], taxonomy["scientific_name"], taxonomy.index):
        codes |= {folded(name): code for name, code in zip(names, taxonomy.index) if name}
    return codes


def _classes(cells: tuple[str, ...], codes: dict[str, str], place: str) -> list[str]:
    """The classes that a row's cells agree on. If they name none, the first cell is a label outside the class list."""
    named = set()
    for cell in cells:
        # BirdNET writes "Turdus merula_Eurasian Blackbird", or the two with a comma between.
        parts = [cell] if folded(cell) in codes else re.split(r"[;,|_]", cell)
        named.add(frozenset(codes[part] for part in map(folded, map(str.strip, parts)) if part in codes))
    known = [sorted(own) for own in named if own]
    if len(known) > 1:
        raise KitError(f"{place} names different species: {listing(cells)}. Make its cells agree.")
    if not known and "\N{REPLACEMENT CHARACTER}" in "".join(cells):
        raise KitError(f"{place}: {listing(cells)} is not UTF-8 text. Save the table as UTF-8.")
    if known:
        return known[0]
    return [cells[0] if cells and folded(cells[0]).strip("?") not in ("", "unknown") else _UNNAMED]
