"""Tables of calls that lie beside their recordings."""

import contextlib
import re
from collections import defaultdict
from pathlib import Path

from kitlib.base.errors import KitError
from kitlib.files import audio
from kitlib.files.storage import StrPath
from kitlib.files.tables import MissingColumn, read_table, refuse_cells, seconds

POINT_MARGIN_S = 1.5  # excluded on either side of a point label
# A table has its recording's name, but for Raven's ending and BirdVox-full-night's wording.
_TABLES, _RAVEN_ENDING = (".csv", ".tsv", ".txt"), re.compile(r"(\.table\.\d+)?\.selections$")
_CALL_COLUMNS = (["start", "end"], ["begin_time_(s)", "end_time_(s)"], ["time"], ["time_(s)"])


def annotated_files(folder: StrPath) -> dict[Path, list[Path]]:
    """The audio files of a folder, each with the tables that list its calls."""
    tables, files = defaultdict(list), {}
    for table in sorted(Path(folder).expanduser().rglob("[!.]*")):
        if table.suffix.lower() in _TABLES:
            tables[_RAVEN_ENDING.sub("", table.stem.lower()).replace("csv-annotations", "flac-audio")].append(table)
    for path in audio.find_audio(folder):
        named = tables[path.stem.lower()] + tables[path.name.lower()]
        files[path] = [table for table in named if table.parent == path.parent] or named
    return files


def read_calls(path: Path) -> list[tuple[float, float]]:
    """(start, end) in seconds of the calls in a table of intervals or of points."""
    for columns in _CALL_COLUMNS:
        with contextlib.suppress(MissingColumn):
            table, margin = read_table(path, columns), POINT_MARGIN_S * (len(columns) == 1)
            starts, ends = seconds(table, columns[0]), seconds(table, columns[-1])
            refuse_cells(table, columns[-1], ends < starts, "is before its start")
            return list(zip(starts - margin, ends + margin))
    raise KitError(f"{path} should list the calls in the recording of its name, in columns start and end, or time.")
