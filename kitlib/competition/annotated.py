"""From the calls that people marked in their own soundscapes to labelled windows."""

import re
from collections import defaultdict
from pathlib import Path

import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.competition.editions import Edition
from kitlib.competition.species import BACKGROUND_NAMES, ClassFinder
from kitlib.files import audio
from kitlib.files.annotations import find_calls

_NO_CALL = "nocall"
_UNNAMED = ""
_NO_CALL_NAME = re.compile(rf"((no.?call|{'|'.join(BACKGROUND_NAMES)})[_, ]*)+", re.IGNORECASE)
_DOUBTFUL_NAME = re.compile(r".*\?.*|unk(nown|n)?|unid(entified)?|no.?id|n/?a|-+", re.IGNORECASE)
_LEAST_OVERLAP_S = 0.25  # or half of a shorter call
_LEAST_COVER = 0.9  # of a window, by a selection that says it has no call


def annotated_windows(folder: Path, edition: Edition, finder: ClassFinder, notes: list[str]) -> pd.DataFrame:
    """The windows that the tables among a folder's soundscapes label: `file`, `start`, `end` (seconds), `labels`.

    A window that no selection reaches is unknown and has no row, and so is one with a call that nobody named.
    """
    files = audio.files_in(folder)
    recordings = [path for path in files if audio.is_audio(path.name)]
    found = find_calls(recordings, files, for_labels=True, with_detections=edition.detections_are_labels)
    marked = defaultdict[tuple[str, int], list[str]](list)
    detected = defaultdict[tuple[str, int], list[str]](list)
    for recording, tables in found.calls.items():
        file = recording.relative_to(folder).as_posix()
        for table, calls in tables.items():
            for line, start, end, names, by_model in calls[["start", "end", "names", "by_model"]].itertuples():
                labels = _classes(names, finder, f"{table}, line {line}")
                windows = detected if by_model and not edition.detections_are_labels else marked
                for window in _reached(start, end, edition.window_s, labels == [_NO_CALL]):
                    windows[file, window] += [label for label in labels if label != _NO_CALL]
    # A person who added a call to a model's table may or may not agree with its other calls in that window.
    rows = [
        (file, window * edition.window_s, (window + 1) * edition.window_s, tuple(labels))
        for (file, window), labels in marked.items()
        if _UNNAMED not in labels and set(detected[file, window]) <= set(labels)
    ]

    remarks = found.remarks(folder)
    if found.with_detections:
        tables_named = listing((path.relative_to(folder) for path in found.with_detections), 3)
        verdict = "They are not labels. If you have checked them, set edition: {detections_are_labels: true}"
        if edition.detections_are_labels:
            verdict = "They count as labels, so scores show only how far a run agrees with them"
        remarks.append(f"the rows with a score in {tables_named} are a model's detections. {verdict}")
    if found.calls:
        remarks.append(f"the tables beside {len(found.calls)} files label {len(rows)} windows")
    if unknown := len(marked) - len(rows):
        remarks[-1] += f", and {unknown} more hold a call with no name, or one that only a model named"
    notes += [f"{folder.name}/: {remark}." for remark in remarks]
    return pd.DataFrame(rows, columns=["file", "start", "end", "labels"])


def _reached(start: float, end: float, window_s: float, no_call: bool) -> list[int]:
    """The numbers of the windows that a selection speaks for."""
    least = _LEAST_COVER * window_s if no_call else min(_LEAST_OVERLAP_S, (end - start) / 2)
    touched = range(int(start // window_s), int(end // window_s) + 1)
    return [window for window in touched if min(end, (window + 1) * window_s) - max(start, window * window_s) >= least]


def _classes(cells: tuple[str, ...], finder: ClassFinder, place: str) -> list[str]:
    """The labels of a row whose cells agree on its classes. If they name none, the first cell counts."""
    if shared := [cell for cell in cells if len(finder.fitting(cell)) > 1 and not any(map(finder.find, cells))]:
        raise KitError(f"{place}: {shared[0]!r} could be any of {listing(finder.fitting(shared[0]))}. Write its code.")
    readings = [[label for name in re.split("[;|]", cell) for label in _labels(name.strip(), finder)] for cell in cells]
    known = [labels for labels in readings if any(label == _NO_CALL or finder.find(label) for label in labels)]
    if len({frozenset(labels) for labels in known}) > 1:
        raise KitError(f"{place} names different species: {listing(cells)}. Make its cells agree.")
    if not known and "\N{REPLACEMENT CHARACTER}" in "".join(cells):
        raise KitError(f"{place}: {listing(cells)} is not UTF-8 text. Save the table as UTF-8.")
    return sorted(next(filter(None, [*known, *readings]), [_UNNAMED]))


def _labels(name: str, finder: ClassFinder) -> list[str]:
    """The classes in a name. One that has none is a label outside the class list."""
    if _DOUBTFUL_NAME.fullmatch(name) and not finder.find(name):
        return [_UNNAMED]
    if classes := finder.within(name):
        return classes
    if _NO_CALL_NAME.fullmatch(name):
        return [_NO_CALL]
    return [name] if name else []
