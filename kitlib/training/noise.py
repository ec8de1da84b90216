"""Where background noise comes from: `noise_dir`, and windows that are labelled as having no call."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from kitlib.base.errors import KitError
from kitlib.files import audio
from kitlib.files.annotations import annotated_files, call_spans
from kitlib.files.storage import StrPath
from kitlib.training.clips import Clip


def source_id(path: StrPath) -> str:
    """The recording that a noise file is, or that it was cut from if it is named `<id>__<anything>`."""
    return Path(path).stem.rsplit("__", 1)[0]


def noise_clips(noise_dir: StrPath, shortest_s: float) -> list[Clip]:
    """The files of a folder. Those with a table of calls give their call-free stretches of `shortest_s` or more."""
    clips = []
    for path, own in annotated_files(noise_dir).items():
        if not own:
            clips.append(Clip(str(path)))
        else:
            gaps = free_stretches(call_spans(own.values()), audio.duration(path))
            clips += [Clip(str(path), start, end) for start, end in gaps if end - start >= shortest_s]
    if not clips:
        raise KitError(f"The recordings in {noise_dir} have no call-free stretch of {shortest_s:g} s.")
    return clips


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
