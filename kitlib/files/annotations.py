"""Tables of calls that lie beside their recordings: Raven's, Audacity's, BirdNET's, the kit's own, and plain ones."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath, PureWindowsPath

import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.files import audio
from kitlib.files.decoders import MAX_HOURS
from kitlib.files.storage import StrPath
from kitlib.files.tables import MissingColumn, folded, read_table, refuse_cells, seconds

POINT_MARGIN_S = 1.5  # a point label stands for this much on either side
_TIME_COLUMNS = (
    ["begin_time_(s)", "end_time_(s)"],
    ["start_(s)", "end_(s)"],
    ["start", "end"],
    ["start_time", "end_time"],
    ["offset", "duration"],
    ["time"],
    ["time_(s)"],
)
_FILE_COLUMNS = ("begin_path", "begin_file", "filepath", "file", "filename", "in_file")
_LABEL_COLUMNS = re.compile(r"species(_code)?|(scientific|common)_name|class|(primary_)?labels?|annotation|tags")
# These are read even where no recording has their name, since their rows name recordings.
_OF_MANY_FILES = re.compile(r"(.*\.selections|birdnet_(selectiontable|combinedtable|kaleidoscope)|detections)\.\w+")
_AUDACITY_ROW = re.compile(r'[\s"]*\d[\d.,eE+-]*[ "]*\t[ "]*\d[\d.,eE+-]*[\s"]')
# A cell that could be a time. UTF-16 hides its cells between zeros.
_TIME_CELL = re.compile(r"(^|[,;\t|])[ \"]*\d[\d.:]*[ \"]*($|[,;\t|])|\0", re.MULTILINE)


def annotated_files(folder: StrPath) -> dict[Path, dict[Path, pd.DataFrame]]:
    """The audio files of a folder, each with its `find_calls`, which are empty if no table lists it."""
    recordings = audio.find_audio(folder)
    calls = find_calls(recordings, audio.files_in(Path(folder).expanduser()))
    return {path: calls.get(path, {}) for path in recordings}


def call_spans(tables: Iterable[pd.DataFrame]) -> list[tuple[float, float]]:
    """(start, end) in seconds of the calls in some tables, with a margin around points."""
    spans = [span for calls in tables for span in zip(calls["start"], calls["end"])]
    return [(start, end) if end > start else (start - POINT_MARGIN_S, end + POINT_MARGIN_S) for start, end in spans]


def find_calls(recordings: Iterable[Path], files: Iterable[Path]) -> dict[Path, dict[Path, pd.DataFrame]]:
    """By recording and table, the rows of `read_calls` that the tables among `files` have for it."""
    named, found = defaultdict(list), defaultdict[Path, dict](dict)
    for path in recordings:
        for name in {folded(path.name), folded(path.stem)}:
            named[name].append(path)
    for table in (path for path in files if path.suffix.lower() in (".csv", ".tsv", ".txt")):
        own = next((named[name] for name in _recording_names(table) if name in named), [])
        if not (own or _OF_MANY_FILES.fullmatch(table.name.lower())) or (calls := read_calls(table)) is None:
            continue
        for file, rows in calls.groupby("file"):
            place = PureWindowsPath(file)  # takes either slash
            listed = named.get(folded(place.name), [])
            # The table's own name counts, unless its rows name other recordings. Its one may have been renamed since.
            by_name = own and len(rows) == len(calls) and (not listed or own[0] in listed)
            for path in _nearest(own, table, table) if by_name else _nearest(listed, place, table):
                found[path][table] = pd.concat([found[path].get(table), rows])
    return found


def _recording_names(table: Path) -> Iterator[str]:
    """What its recording could be called, the longest first: each program adds its own ending after a dot."""
    name = folded(table.name).replace("csv-annotations", "flac-audio")  # BirdVox-full-night's wording
    while name := name.rpartition(".")[0]:
        yield name


def _nearest(paths: list[Path], place: PurePath, table: Path) -> list[Path]:
    """Of recordings with one name, those whose folders end like those of `place`, or else lie nearest the table."""

    def likeness(path: Path) -> tuple[int, ...]:
        endings = [folded(one.parent.as_posix()).split("/")[::-1] for one in (path, place)]
        return tuple(len(os.path.commonprefix(pair)) for pair in (endings, [path.parts, table.parts]))  # type: ignore

    best = max(map(likeness, paths), default=None)
    nearest = [path for path in paths if likeness(path) == best]
    if len({path.parent for path in nearest}) > 1:
        raise KitError(f"{table} could be about any of {listing(nearest)}. Put it beside its recording.")
    return nearest


def read_calls(path: Path) -> pd.DataFrame | None:
    """A row per call, by line number, or None for notes and an AudioMoth's GPS log, which list no calls.

    Returns
    -------
    `start` and `end` in seconds, equal for a point; `names`, a tuple of the cells that may name the species; and the
    `file` that the row names, if any.
    """
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = file.read(1 << 16)
    if not head and re.search(r"selection|\.results\.csv", path.name.lower()):  # only Audacity writes no header
        raise KitError(f"{path} is empty, without even a header. Export it again, or delete it.")
    if _AUDACITY_ROW.match(head + "\n"):
        return _calls(_read_audacity(path), "start", "end")
    for columns in _TIME_COLUMNS:
        with contextlib.suppress(MissingColumn):
            return _calls(read_table(path, columns, free_text=True), columns[0], columns[-1])
    if "PPS_NUMBER" in head or not _TIME_CELL.search(head):
        return None
    raise KitError(
        f"{path} should list the calls in the recording of its name, as UTF-8 text from Raven, Audacity or BirdNET, "
        "or in the columns start and end, or time. If it lists no calls, move it or rename it."
    )


def _read_audacity(path: Path) -> pd.DataFrame:
    """It has no header and no quoting. A line that starts with a backslash gives the frequencies of the one above."""
    lines = enumerate(path.read_text(encoding="utf-8-sig", errors="replace").split("\n"), 1)
    rows = {number: f"{line}\t\t".split("\t")[:3] for number, line in lines if line.strip()[:1] not in ("", "\\")}
    table = pd.DataFrame(list(rows.values()), list(rows), ["start", "end", "label"], object).map(
        lambda cell: cell.strip().strip('"')
    )
    table["label"] = table["label"].str.replace(r" \([01]\.\d+\)$", "", regex=True)  # the kit's probability
    table.attrs = {"path": str(path), "separator": "\t"}
    return table


def _calls(table: pd.DataFrame, first: str, last: str) -> pd.DataFrame:
    start, end = seconds(table, first), seconds(table, last)
    end = start + end if last == "duration" else end
    refuse_cells(table, last, end < start, "is before its start")
    if "file_offset_(s)" in table:  # Raven's own times run on through a sequence of files
        shift = seconds(table, "file_offset_(s)") - start
        start, end = start + shift, end + shift
    refuse_cells(table, last, end > MAX_HOURS * 3600, f"is after the limit of {MAX_HOURS} hours")
    cells = table[[name for name in table if _LABEL_COLUMNS.fullmatch(name)]].to_numpy()
    names = pd.Series([tuple(filter(None, row)) for row in cells], table.index, object)
    return pd.DataFrame({"start": start, "end": end, "names": names, "file": _files(table)})


def _files(table: pd.DataFrame) -> pd.Series | str:
    """The file that each row names. One that was added by hand may name none."""
    column = next((name for name in _FILE_COLUMNS if name in table), None)
    named = set(table[column]) - {""} if column else set()
    if not column or len(named) < 2:
        return max(named, default="")
    refuse_cells(table, column, table[column] == "", "is empty, and the table is about several files")
    return table[column]


def free_stretches(calls: Iterable[tuple[float, float]], duration_s: float) -> list[tuple[float, float]]:
    """What `calls` leave of a recording."""
    stretches, free_from = [], 0.0
    for start, end in [*sorted(calls), (duration_s, duration_s)]:
        if min(start, duration_s) > free_from:
            stretches.append((free_from, min(start, duration_s)))
        free_from = max(free_from, end)
    return stretches
