"""Where background noise comes from: files, windows with no call, unlabelled soundscapes, and made-up noise."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError
from kitlib.competition.folds import seeded_sample
from kitlib.competition.names import recording_id
from kitlib.competition.reader import Competition
from kitlib.files import audio
from kitlib.files.annotations import annotated_files, call_spans, free_stretches
from kitlib.files.storage import StrPath
from kitlib.recipes import Recipe
from kitlib.training.clips import Clip

NOISE_SOURCES = ("files", "no_call", "soundscapes", "synthetic")
STEADY_TAXA = ("Amphibia", "Insecta")


@dataclass(frozen=True)
class Noise:
    """What a run may mix in."""

    files: list[Clip]
    no_call: list[Clip]
    soundscapes: list[Clip]  # unlabelled: their events are taken out
    steady_classes: np.ndarray  # (classes,), a mask of those that may stay in such a background

    def shares(self, recipe: Recipe) -> np.ndarray:
        """Of each of `NOISE_SOURCES`. All are 0 if no noise is mixed in."""
        # Made-up noise stands for sites that training never meets, and it alone is sure to hold no frog.
        made_up = bool(recipe.backgrounds and recipe.noise_mix)
        shares = np.array([bool(self.files), bool(self.no_call), bool(self.soundscapes), made_up], float)
        if recipe.site_noise and (others := shares.sum() - shares[1]) and self.no_call:
            shares *= (1 - recipe.site_noise) / others
            shares[1] = recipe.site_noise
        return shares


def gather_noise(
    competition: Competition,
    recipe: Recipe,
    held: np.ndarray,
    held_ids: set[str],
    classes: list[str],
    noise_dir: StrPath | None,
) -> Noise:
    """The noise for a fold that holds out the mask `held` of the soundscapes, and the recordings `held_ids`."""
    steady = competition.taxonomy["class_name"][classes].isin(STEADY_TAXA).to_numpy()
    if not recipe.noise_mix:
        return Noise([], [], [], steady)
    usable = competition.soundscapes[~held]
    files = noise_clips(noise_dir, recipe.excerpt_s) if noise_dir else []
    files += [Clip(str(path)) for path in competition.backgrounds]
    no_call = no_call_clips(competition.windows.merge(usable[["file", "path"]], on="file"))
    unlabelled = seeded_sample(usable[~usable["labelled"]], recipe.backgrounds)["path"]
    held_names = held_ids | {name.rpartition("/")[2] for name in held_ids}  # a copy has lost its folder
    return Noise(
        [clip for clip in files if held_names.isdisjoint([source_id(clip.path), recording_id(clip.path)])],
        no_call if recipe.site_noise or recipe.backgrounds else [],
        [Clip(path) for path in unlabelled],
        steady,
    )


def source_id(path: StrPath) -> str:
    """The recording that a noise file is, or that it was cut from if it is named `<id>__<anything>`."""
    return recording_id(Path(path).name).rsplit("__", 1)[0]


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


def no_call_clips(windows: pd.DataFrame) -> list[Clip]:
    """Runs of adjoining windows (`path`, `start`, `end`, `labels`) without a label. Unlisted time is never used."""
    clips: list[Clip] = []
    for path, start, end, labels in windows[["path", "start", "end", "labels"]].itertuples(index=False):
        if not labels:
            adjoins = bool(clips) and (clips[-1].path, clips[-1].end) == (path, start)
            clips.append(Clip(path, clips.pop().start if adjoins else start, end))
    return clips
