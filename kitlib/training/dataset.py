"""What one fold of a recipe may learn from, and what it is validated on. No audio is opened here."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError
from kitlib.competition import geography
from kitlib.competition.folds import Fold, held_out_soundscapes, recording_folds, unseen, validation_sample
from kitlib.competition.labels import label_matrix
from kitlib.competition.reader import Competition
from kitlib.files.storage import StrPath, fingerprint
from kitlib.files.tables import numbers, read_table, refuse_cells, seconds
from kitlib.recipes import Recipe
from kitlib.training.clips import Clip
from kitlib.training.noise import no_call_clips, noise_clips, source_id
from kitlib.training.pseudo_labels import PseudoLabels


@dataclass(frozen=True)
class Pool:
    """Clips to draw from, with their `targets` (clips, classes), relative `chances` and loss `weights` (clips,)."""

    clips: list[Clip]
    targets: np.ndarray
    chances: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Dataset:
    classes: list[str]  # those with an example: the model's outputs
    pools: list[Pool]  # focal recordings, labelled windows, pseudo-labelled windows
    shares: list[float]  # of each pool among the examples
    validation: Pool
    noise: list[Clip]
    site_noise: list[Clip]
    guides: dict[str, np.ndarray]  # by path: (stretches, 3) of start, end and the probability of a bird
    inherited: frozenset[str]  # the recordings that the teachers saw

    @property
    def training_clips(self) -> list[Clip]:
        return [*self.noise, *self.site_noise, *(clip for pool in self.pools for clip in pool.clips)]

    @property
    def seen(self) -> frozenset[str]:
        paths = {clip.path for clip in self.training_clips}
        return self.inherited | {Path(path).stem for path in paths} | {source_id(clip.path) for clip in self.noise}

    def fingerprint(self) -> str:
        """A digest of names, sizes, stretches and labels, and of nothing that depends on where the files are."""
        clips = self.training_clips + self.validation.clips
        files = {path: (Path(path).name, _size(path)) for path in {clip.path for clip in clips}}
        arrays = [array for pool in (*self.pools, self.validation) for array in (pool.targets, pool.weights)]
        digests = [fingerprint(array.astype(np.float16).tobytes()) for array in (*arrays, *self.guides.values())]
        return fingerprint([self.classes, digests, [(*files[clip.path], clip.start, clip.end) for clip in clips]])


def _size(path: str) -> int:
    return Path(path).stat().st_size if Path(path).exists() else -1


def build_dataset(
    competition: Competition,
    recipe: Recipe,
    fold: Fold,
    noise_dir: StrPath | None = None,
    pseudo_labels: StrPath | None = None,
    strong_labels: StrPath | None = None,
    ancestor_saw: frozenset[str] = frozenset(),
) -> Dataset:
    """Split the competition for `fold`, and keep what is held out away from every use in training."""
    recordings, soundscapes = competition.recordings, competition.soundscapes
    if recordings.empty:
        raise KitError(
            f"{competition.folder} has no training recordings: {competition.edition.train_table} is missing or empty."
        )
    held = np.isin(recording_folds(recordings, recipe.n_folds), [] if fold == "all" else [fold])
    held_scapes = held_out_soundscapes(soundscapes, fold, recipe.n_folds)
    held_ids, usable = {*recordings["id"][held], *soundscapes["id"][held_scapes]}, soundscapes[~held_scapes]
    windows = competition.windows.merge(usable[["file", "path"]], on="file")
    if recipe.pseudo_share and not pseudo_labels:
        raise KitError(
            "The recipe has a pseudo_share, but no pseudo-labels were given. Make them with 04_pseudo_label."
        )
    pseudo = PseudoLabels.load(pseudo_labels, competition.classes) if pseudo_labels and recipe.pseudo_share else None
    inherited = ancestor_saw | (pseudo.seen if pseudo else frozenset())

    allowed = (
        geography.species_near(recordings, recipe.place, recipe.radius_km) if recipe.radius_km else competition.classes
    )
    wanted = recordings["primary_label"].isin(allowed).to_numpy()
    taught = set(recordings["primary_label"][~held]) | set(pseudo.taught if pseudo else ())
    if recipe.soundscape_share:
        taught.update(*windows["labels"])
    classes = [name for name in competition.classes if name in allowed and name in taught]

    pools = [
        (_focal_pool(recordings[~held & wanted], classes, recipe), 1 - recipe.soundscape_share - recipe.pseudo_share)
    ]
    if recipe.soundscape_share and len(windows):
        pools.append((_window_pool(windows, label_matrix(windows["labels"], classes), recipe), recipe.soundscape_share))
    if pseudo:
        rows = pseudo.windows.reset_index().merge(usable[["file", "path"]], on="file")
        if rows.empty:
            raise KitError(
                f"None of the soundscapes in {pseudo_labels} is in {competition.folder} and outside fold {fold}."
            )
        targets = pseudo.targets[np.ix_(rows["index"], [competition.classes.index(name) for name in classes])]
        pools.append((_window_pool(rows, targets, recipe), recipe.pseudo_share))

    noise = noise_clips(noise_dir, recipe.excerpt_s) if noise_dir and recipe.noise_mix else []
    noise = [clip for clip in noise if source_id(clip.path) not in held_ids]
    validation = validation_sample(recordings[held & wanted & unseen(recordings, inherited)], recipe.validation_clips)
    return Dataset(
        classes,
        [pool for pool, _ in pools],
        [share + 1e-9 for _, share in pools],
        _focal_pool(validation, classes, recipe.replace(place=(), radius_km=0, distance_power=0)),
        noise,
        no_call_clips(windows) if recipe.site_noise and recipe.noise_mix else [],
        _read_guides(strong_labels, recordings) if recipe.presence_guided else {},
        inherited,
    )


def _focal_pool(recordings: pd.DataFrame, classes: list[str], recipe: Recipe) -> Pool:
    primary = label_matrix(([name] for name in recordings["primary_label"]), classes)
    targets = np.maximum(
        primary, np.float32(recipe.secondary_target) * label_matrix(recordings["secondary_labels"], classes)
    )
    counts = recordings.groupby("primary_label")["path"].transform("size").to_numpy(float)
    weights = np.ones(len(recordings))
    if recipe.distance_power:
        weights = geography.distance_weights(recordings, recipe.place, recipe.distance_power)
    return Pool([Clip(path) for path in recordings["path"]], targets, counts**-recipe.balance, weights)


def _window_pool(windows: pd.DataFrame, targets: np.ndarray, recipe: Recipe) -> Pool:
    """A clip per window, with as many adjoining ones as the excerpt has room for, and their labels united."""
    paths, starts, ends = (windows[name].to_numpy() for name in ("path", "start", "end"))
    first = last = np.arange(len(windows))
    adjoins = np.r_[(paths[1:] == paths[:-1]) & (starts[1:] == ends[:-1]), False]
    united = targets.astype(np.float32)
    for _ in range(1, math.floor(recipe.excerpt_s / (ends - starts).max())):
        last = last + adjoins[last]
        united = np.maximum(united, targets[last])
    clips = [Clip(*clip) for clip in zip(paths, starts[first].tolist(), ends[last].tolist())]
    return Pool(clips, united, np.ones(len(clips)), np.ones(len(clips)))


def _read_guides(path: StrPath | None, recordings: pd.DataFrame) -> dict[str, np.ndarray]:
    if not path or not Path(path).exists():
        raise KitError(f"presence_guided needs the strong labels of 02_presence, and {path or 'none'} is not there.")
    table = read_table(path, ["file", "start", "end", "probability"])
    probabilities = numbers(table, "probability")
    refuse_cells(table, "probability", ~probabilities.between(0, 1), "is not from 0 to 1")
    stretches = np.column_stack([seconds(table, "start"), seconds(table, "end"), probabilities])
    paths = dict(zip(recordings["filename"], recordings["path"]))
    guides = {paths[file]: stretches[rows] for file, rows in table.groupby("file").indices.items() if file in paths}
    if not guides:
        raise KitError(f"{path} names none of this competition's recordings. Run 02_presence with presence_dirs.")
    return guides
