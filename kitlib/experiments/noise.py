"""Where background noise comes from: files, windows with no call, unlabelled soundscapes, and made-up noise."""

import itertools
from pathlib import Path

import pandas as pd

from kitlib.base.errors import KitError
from kitlib.competition.folds import seeded_sample
from kitlib.competition.origins import Door
from kitlib.competition.reader import Competition
from kitlib.files import audio
from kitlib.files.annotations import annotated_files, call_spans, free_stretches
from kitlib.files.storage import StrPath
from kitlib.recipes import Recipe
from kitlib.training.clips import Clip
from kitlib.training.dataset import Noise

STEADY_TAXA = ("Amphibia", "Insecta")


def gather_noise(
    competition: Competition, recipe: Recipe, door: Door, classes: list[str], noise_dir: StrPath | None
) -> Noise:
    """The noise that the `door` of a fold lets in."""
    steady = competition.taxonomy["class_name"][classes].isin(STEADY_TAXA).to_numpy()
    if not recipe.noise_mix:
        return Noise([], [], [], steady)
    files = []
    if noise_dir:
        folder = Path(noise_dir).expanduser()
        files += _admitted(noise_clips(folder, recipe.excerpt_s), folder, door)
    files += _admitted([Clip(str(path)) for path in competition.backgrounds], competition.folder, door)
    soundscapes = competition.soundscapes[door.soundscapes]
    no_call = no_call_clips(competition.windows.merge(soundscapes[["file", "path"]], on="file"))
    unlabelled = seeded_sample(soundscapes[~soundscapes["labelled"]], recipe.backgrounds)["path"]
    return Noise(files, no_call if recipe.site_noise or recipe.backgrounds else [], list(map(Clip, unlabelled)), steady)


def _admitted(clips: list[Clip], folder: Path, door: Door) -> list[Clip]:
    return list(itertools.compress(clips, door.admit(folder, [clip.path for clip in clips])))


def noise_clips(noise_dir: StrPath, shortest_s: float) -> list[Clip]:
    """The files of a folder. Those with a table of calls give their call-free stretches of `shortest_s` or more."""
    clips = []
    for path, tables in annotated_files(noise_dir).items():
        if not tables:
            clips.append(Clip(str(path)))
        else:
            gaps = free_stretches(call_spans(tables.values()), audio.duration(path))
            clips += [Clip(str(path), start, end) for start, end in gaps if end - start >= shortest_s]
    if not clips:
        raise KitError(f"The recordings in {noise_dir} have no call-free stretch of {shortest_s:g} s.")
    return clips


def no_call_clips(windows: pd.DataFrame) -> list[Clip]:
    """Runs of adjoining windows (`path`, `start`, `end`, `labels`) without a label. Unlisted time is never used."""
    clips: list[Clip] = []
    for path, start, end, labels in windows[["path", "start", "end", "labels"]].itertuples(index=False):
        if not labels:
            adjoins = bool(clips) and (clips[-1].path, clips[-1].end) == (path, start)
            clips.append(Clip(path, clips.pop().start if adjoins else start, end))
    return clips
