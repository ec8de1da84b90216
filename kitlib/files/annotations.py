"""Tables of calls that lie among their recordings: Raven's, Audacity's, BirdNET's, the kit's own, and plain ones."""

import contextlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PureWindowsPath

import pandas as pd

from kitlib.base.errors import AudioError, KitError, listing
from kitlib.files import audio
from kitlib.files.decoders import MAX_HOURS
from kitlib.files.storage import StrPath
from kitlib.files.tables import MissingColumn, folded, read_table, refuse_cells, seconds

POINT_MARGIN_S = 1.5  # a point label stands for this much on either side
# Columns, as `_column_name` spells them. Of several, the first counts.
_STARTS = ("begin_time", "start", "start_time", "begin", "onset", "offset", "time")
_ENDS = ("end_time", "end", "stop", "stop_time")
_LENGTHS = ("duration", "delta_time", "length", "dur")
_FILES = ("begin_path", "begin_file", "filepath", "file", "filename", "in_file", "file_path", "file_name", "path",
          "sound_files", "audio_file", "recording")  # fmt: skip
_SPECIES = re.compile(
    r"(species|taxon|class|scientific|common|english|latin)(_?(name|code|id))?|(sci|com|bird)_?name|(e_?bird|alpha)_code"
    r"|(primary_)?labels?|annotations?|tags?|birds?|top1_?match|(manual|auto)_id"
)
_FURTHER_SPECIES = re.compile(r"(secondary|other|background)_(labels?|species)|(species|label)_?\d")
_SCORE = re.compile(r"p|(.*_)?(conf(idence)?|prob(a|ability)?|pred(iction)?|score|logit|likelihood)s?(_.*|\d+)?")
# As in "Robin (0.93)", "Robin 93%", or BirdNET's fourth cell.
_SCORE_IN_LABEL = re.compile(r"[\s_:,;(\[]+([01][.,]\d+|[\d.,]+ ?%)[)\]]?$")
# These are read even where no recording has their name and they name no species, since their rows name recordings.
_OF_MANY_FILES = re.compile(r"(.*\.selections|birdnet_(selectiontable|combinedtable|kaleidoscope)|detections)\.\w+")
_AUDACITY_ROW = re.compile(r'[\s"]*\d[\d.,eE+-]*[ "]*\t[ "]*\d[\d.,eE+-]*[\s"]')
# A cell that could be a time. UTF-16 hides its cells between zeros.
_TIME_CELL = re.compile(r"(^|[,;\t|])[ \"]*\d[\d.:]*[ \"]*($|[,;\t|])|\0", re.MULTILINE)


@dataclass
class FoundCalls:
    """What the tables of a folder say, and what of them is not used.

    Attributes
    ----------
    calls : by recording and table, a row per call, by line number: `start` and `end` in seconds, equal for a point;
        `names`, a tuple of the cells that may name the species; and `by_model`, true for a detection.
    with_detections : the tables that hold a model's detections.
    doubts : by what there is to say of them, the tables that the user should hear of.
    """

    calls: dict[Path, dict[Path, pd.DataFrame]] = field(default_factory=dict)
    with_detections: list[Path] = field(default_factory=list)
    doubts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def remarks(self, folder: Path) -> list[str]:
        return [f"{doubt}: {listing(tables)}".replace(f"{folder}{os.sep}", "") for doubt, tables in self.doubts.items()]


def annotated_files(folder: StrPath) -> dict[Path, dict[Path, pd.DataFrame]]:
    """The audio files of a folder, each with its calls by table. Detections count. Unused tables are printed."""
    folder = Path(folder).expanduser()
    recordings = audio.find_audio(folder)
    found = find_calls(recordings, audio.files_in(folder))
    for remark in found.remarks(folder):
        print(f"{folder}: {remark}.")
    return {path: found.calls.get(path, {}) for path in recordings}


def length_of(recording: Path) -> float:
    """In seconds. A file that cannot be read is reported where it is used, and sets no limit here."""
    with contextlib.suppress(AudioError):
        return audio.duration(recording)
    return math.inf


def call_spans(tables: Iterable[pd.DataFrame]) -> list[tuple[float, float]]:
    """(start, end) in seconds of the calls in some tables, with a margin around points."""
    spans = [span for calls in tables for span in zip(calls["start"], calls["end"])]
    return [(start, end) if end > start else (start - POINT_MARGIN_S, end + POINT_MARGIN_S) for start, end in spans]


def find_calls(
    recordings: Iterable[Path], files: Iterable[Path], for_labels: bool = False, with_detections: bool = True
) -> FoundCalls:
    """The calls that the tables among `files` list for `recordings`.

    `for_labels` leaves out the tables that name no species. Without `with_detections`, those of nothing else go too.
    """
    named = defaultdict(list)
    for path in recordings:
        for name in {folded(path.name), folded(path.stem)}:
            named[name].append(path)
    found = FoundCalls()
    for path in (path for path in files if path.suffix.lower() in (".csv", ".tsv", ".txt")):
        namesakes = next((named[name] for name in _recording_names(path) if name in named), [])
        expected = bool(namesakes or _OF_MANY_FILES.fullmatch(path.name.lower()))
        try:
            table = _read_rows(path)
        except KitError:
            if expected:
                raise
            found.doubts["these tables are not used, since they cannot be read as lists of calls"].append(str(path))
            continue
        if table is None:
            continue
        by_model = _by_model(table)
        if by_model.any():
            found.with_detections.append(path)
            if by_model.all() and not with_detections:
                continue
        # A list of files with times may be anything, such as where clips were cut from.
        needs_species = for_labels or not (expected or by_model.any())
        if not expected and set(_FILES).isdisjoint(table):
            found.doubts["these tables are not used, since they match no recording"].append(str(path))
        elif needs_species and len(table) and not any(map(_SPECIES.fullmatch, table)):
            found.doubts["these tables are not used, since they have no column such as Species"].append(str(path))
        else:
            _add_calls(found, path, _calls(table.assign(by_model=by_model)), named, namesakes)
            if for_labels and "top1match" in table and not by_model.any():
                found.doubts["TOP1MATCH is a classifier's guess, and counts as a label in"].append(str(path))
    return found


def _add_calls(
    found: FoundCalls, table: Path, calls: pd.DataFrame, named: dict[str, list[Path]], namesakes: list[Path]
) -> None:
    """Give each of a table's rows to its recording. `namesakes` are the recordings that have the table's name."""
    for file, rows in calls.groupby("file"):
        place = PureWindowsPath(file)  # takes either slash
        listed = named.get(folded(place.name)) or named.get(folded(place.stem), [])
        # The table's own name counts, unless its rows name other recordings. Its one may have been renamed since.
        by_name = namesakes and len(rows) == len(calls) and (not listed or namesakes[0] in listed)
        recordings = _nearest(namesakes, table, table) if by_name else _nearest(listed, place, table)
        if not recordings:
            found.doubts["these rows are not used, since they match no recording"].append(f"{table} ({place.name})")
        for recording in recordings:
            length = length_of(recording)
            late = rows[(rows["start"] >= length) & (rows["end"] > length)]
            if len(late):
                raise KitError(
                    f"{table}, line {late.index[0]}: a call starts at {late['start'].iloc[0]:g} s, "
                    f"but {recording.name} ends at {length:g} s. Times must be seconds from the start of that file."
                )
            tables = found.calls.setdefault(recording, {})
            tables[table] = pd.concat([tables.get(table), rows])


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


def _column_name(heading: str) -> str:
    """`Begin Time (s)`, R's `Begin.Time..s.` and `BeginTime` are all `begin_time`. Other units than seconds stay."""
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", heading).strip("_").lower()
    return re.sub(r"(_in)?_(s|secs?|seconds)$", "", words)


def _read_rows(path: Path) -> pd.DataFrame | None:
    """A table of calls as text, or None for notes and an AudioMoth's GPS log, which list no calls."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = file.read(1 << 16)
    if not head and re.search(r"selection|\.results\.csv", path.name.lower()):  # only Audacity writes no header
        raise KitError(f"{path} is empty, without even a header. Export it again, or delete it.")
    if _AUDACITY_ROW.match(head + "\n"):
        return _read_audacity(path)
    for start in _STARTS:
        with contextlib.suppress(MissingColumn):
            return read_table(path, [start], free_text=True, column_name=_column_name)
    if "PPS_NUMBER" in head or not _TIME_CELL.search(head):
        return None
    raise KitError(
        f"{path} should list the calls in the recording of its name, as UTF-8 text from Raven, Audacity or BirdNET, "
        "or in the columns start and end, or time, in seconds. If it lists no calls, move it or rename it."
    )


def _read_audacity(path: Path) -> pd.DataFrame:
    """It has no header and no quoting. A line that starts with a backslash gives the frequencies of the one above."""
    lines = enumerate(path.read_text(encoding="utf-8-sig", errors="replace").split("\n"), 1)
    rows = {
        number: [cell.strip() for cell in f"{line}\t\t".replace('"', "").split("\t", 2)]
        for number, line in lines
        if line.strip(' \t"')[:1] not in ("", "\\")
    }
    table = pd.DataFrame(list(rows.values()), list(rows), ["start", "end", "label"], object)
    table.attrs = {"path": str(path), "separator": "\t"}
    # Other programs write such rows too, with a value or a duration where Audacity has the end and the label.
    further_cells = table["label"].str.replace(_SCORE_IN_LABEL, "", regex=True).str.contains(r"\t|^\d+[.,]\d+$")
    remedy = "Add a header that names the columns: start, end or duration, and label"
    refuse_cells(table, "label", further_cells, f"is not one label, as Audacity writes it. {remedy}")
    return table


def _by_model(table: pd.DataFrame) -> pd.Series:
    """A mask of the rows that are detections. Those that a person adds to a model's table have no score."""
    by_model = pd.Series(False, table.index)
    for column in table:
        if _SCORE.fullmatch(column):
            by_model |= table[column].str.match(r"[-+\N{MINUS SIGN}]?[.,]?\d").astype(bool)
        elif _SPECIES.fullmatch(column):
            by_model |= table[column].map(_SCORE_IN_LABEL.search).notna()
    # Kaleidoscope keeps a person's verdict beside its classifier's.
    if "manual_id" in table:
        return (table["manual_id"] == "") & (by_model | ("top1match" in table or "auto_id" in table))
    return by_model | ("auto_id" in table)


def _calls(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that `FoundCalls` describes, with the `file` that each names, if any."""
    files = _files(table)
    start, end = _times(table, files)
    cells = table[[column for column in table if _SPECIES.fullmatch(column)]]
    names = [tuple(_SCORE_IN_LABEL.sub("", cell) for cell in row if cell) for row in cells.to_numpy()]
    if "manual_id" in table:
        names = [(verdict,) if verdict else others for verdict, others in zip(table["manual_id"], names)]
    calls = table[["by_model"]].assign(start=start, end=end, file=files, names=pd.Series(names, table.index, object))
    further = [
        table[column].str.replace(r"[\[\]']", "", regex=True) for column in filter(_FURTHER_SPECIES.fullmatch, table)
    ]
    return pd.concat([calls, *(calls.assign(names=list(zip(more)))[more != ""] for more in further)])


def _times(table: pd.DataFrame, files: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Where each call starts and ends, in seconds from the start of its file."""
    path = table.attrs["path"]
    first = next(column for column in _STARTS if column in table)
    ends = (*_ENDS, "offset") if first == "onset" else _ENDS
    last = next((column for column in (*ends, *_LENGTHS) if column in table), first)
    if last == first and (first != "time" or any(column.startswith((*_ENDS, *_LENGTHS)) for column in table)):
        raise KitError(
            f"{path} has the column {first}, but no end or duration in seconds. It has {listing(table, 20)}."
        )
    start = seconds(table, first)
    end = seconds(table, last)
    if last in _LENGTHS:
        end += start
    refuse_cells(table, last, end < start, "is before its start")
    if "file_offset" in table:
        offset = seconds(table, "file_offset")
        elsewhere = (files == "") & ((offset - start).abs() > 1)
        refuse_cells(table, "file_offset", elsewhere, "lies in a later file. Add Raven's measurement Begin File")
        end += offset - start
        start = offset
    elif files.nunique() > 1 and first == "begin_time" and "selection" in table:
        raise KitError(f"{path}: Raven's times run on through several files. Add its measurement File Offset (s).")
    refuse_cells(table, last, end > MAX_HOURS * 3600, f"is after the limit of {MAX_HOURS} hours")
    return start, end


def _files(table: pd.DataFrame) -> pd.Series:
    """The file that each row names. One that was added by hand may name none."""
    column = next((name for name in _FILES if name in table and table[name].any()), "")
    files = table[column] if column else pd.Series("", table.index)
    if "folder" in table and column == "in_file":  # Kaleidoscope
        files = (table["folder"] + "/" + files).str.lstrip("/").where(files != "", "")
    named = set(files) - {""}
    if len(named) > 1:
        refuse_cells(table, column, files == "", "is empty, and the table is about several files")
    return files.replace("", max(named, default=""))


def free_stretches(calls: Iterable[tuple[float, float]], duration_s: float) -> list[tuple[float, float]]:
    """What `calls` leave of a recording."""
    stretches, free_from = [], 0.0
    for start, end in [*sorted(calls), (duration_s, duration_s)]:
        if min(start, duration_s) > free_from:
            stretches.append((free_from, min(start, duration_s)))
        free_from = max(free_from, end)
    return stretches
