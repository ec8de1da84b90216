"""Where background noise comes from: `noise_dir`, and windows that are labelled as having no call."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from kitlib import audio
from kitlib.errors import KitError
from kitlib.storage import StrPath
from kitlib.tables import MissingColumn, read_table, refuse_cells, seconds
from kitlib.training.clips import Clip

POINT_MARGIN_S = 1.5  # excluded on either side of a point label
# A table has its recording's name, but for Raven's ending and BirdVox-full-night's wording.
_TABLES, _RAVEN_ENDING = (".csv", ".tsv", ".txt"), re.compile(r"(\.table\.\d+)?\.selections$")
_CALL_COLUMNS = (["start", "end"], ["begin_time_(s)", "end_time_(s)"], ["time"], ["time_(s)"])


def source_id(path: StrPath) -> str:
    """The recording that a noise file is, or that it was cut from if it is named `<id>__<anything>`."""
    return Path(path).stem.rsplit("__", 1)[0]


def noise_files(noise_dir: StrPath) -> dict[Path, list[Path]]:
    """The audio files of a folder, each with the tables that list its calls."""
    tables, files = defaultdict(list), {}
    for table in sorted(Path(noise_dir).expanduser().rglob("[!.]*")):
        if table.suffix.lower() in _TABLES:
            tables[_RAVEN_ENDING.sub("", table.stem.lower()).replace("csv-annotations", "flac-audio")].append(table)
    for path in audio.find_audio(noise_dir):
        named = tables[path.stem.lower()] + tables[path.name.lower()]
        files[path] = [table for table in named if table.parent == path.parent] or named
    return files


def noise_clips(noise_dir: StrPath, shortest_s: float) -> list[Clip]:
    """The files of a folder. Those with a table of calls give their call-free stretches of `shortest_s` or more."""
    clips = []
    for path, own in noise_files(noise_dir).items():
        if not own:
            clips.append(Clip(str(path)))
        else:
            gaps = free_stretches([call for table in own for call in read_calls(table)], audio.duration(path))
            clips += [Clip(str(path), start, end) for start, end in gaps if end - start >= shortest_s]
    if not clips:
        raise KitError(f"The recordings in {noise_dir} have no call-free stretch of {shortest_s:g} s.")
    return clips


def read_calls(path: Path) -> list[tuple[float, float]]:
    """(start, end) in seconds of the calls in a table of intervals or of points."""
    for columns in _CALL_COLUMNS:
        with contextlib.suppress(MissingColumn):
            table, margin = read_table(path, columns), POINT_MARGIN_S * (len(columns) == 1)
            starts, ends = seconds(table, columns[0]), seconds(table, columns[-1])
            refuse_cells(table, columns[-1], ends < starts, "is before its start")
            return list(zip(starts - margin, ends + margin))
    raise KitError(f"{path} should list the calls in the recording of its name, in columns start and end, or time.")


def free_stretches(calls: Iterable[tuple[float, float]], duration_s: float) -> list[tuple[float, float]]:
    """What `calls` leave of a recording."""
    stretches, free_from = [], 0.0
    for start, end in [*sorted(calls), (duration_s, duration_s)]:
        if min(start, duration_s) > free_from:
            stretches.append((free_from, min(start, duration_s)))
        free_from = max(free_from, end)
    return stretches


def no_call_clips(windows: pd.DataFrame) -> list[Clip]:
    """Runs of adjoining windows (`path`, `start`, `end`, `labels`) without a label. Unlisted time is never used."""
    clips: list[Clip] = []
    for path, start, end, labels in windows[["path", "start", "end", "labels"]].itertuples(index=False):
        if not labels:
            adjoins = bool(clips) and (clips[-1].path, clips[-1].end) == (path, start)
            clips.append(Clip(path, clips.pop().start if adjoins else start, end))
    return clips
