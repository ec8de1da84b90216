"""What one fold of a recipe may learn from, and what it is validated on. No audio is decoded here."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, check_choice, listing
from kitlib.competition import geography
from kitlib.competition.folds import Fold, held_out, seeded_sample, unseen
from kitlib.competition.labels import label_matrix
from kitlib.competition.names import recording_id
from kitlib.competition.reader import Competition
from kitlib.competition.species import ClassFinder
from kitlib.competition.split import with_folds
from kitlib.files.storage import StrPath, fingerprint
from kitlib.files.tables import numbers, read_table, refuse_cells, seconds
from kitlib.recipes import Recipe
from kitlib.training.clips import Clip
from kitlib.training.noise import STEADY_TAXA, Noise, gather_noise, source_id
from kitlib.training.pseudo_labels import PseudoLabels
from kitlib.training.teacher import TeacherOutputs

_OTHERS_SHARE = 0.25  # of a specialist's focal examples


@dataclass(frozen=True)
class Pool:
    """Clips to draw from, with their `targets` (clips, classes), relative `chances` and loss `weights` (clips,)."""

    clips: list[Clip]
    targets: np.ndarray
    chances: np.ndarray
    weights: np.ndarray
    origin: str = ""  # stands for the `targets` if they are a model's: their last bits differ between machines


@dataclass(frozen=True)
class Dataset:
    classes: list[str]  # those with an example: the model's outputs
    may_be_steady: np.ndarray  # (classes,), a mask: frogs, insects, and those of no known taxon
    pools: list[Pool]  # focal recordings, labelled windows, pseudo-labelled windows
    shares: list[float]  # of each pool among the examples
    validation: Pool
    noise: Noise
    guides: dict[str, np.ndarray]  # by path: (stretches, 3) of start, end and the probability of a bird
    inherited: frozenset[str]  # the recordings that its ancestors and teachers saw
    teacher: TeacherOutputs | None = None

    @property
    def training_clips(self) -> list[Clip]:
        noise = [*self.noise.files, *self.noise.no_call, *self.noise.soundscapes]
        return [*noise, *(clip for pool in self.pools for clip in pool.clips)]

    @property
    def seen(self) -> frozenset[str]:
        paths = {clip.path for clip in self.training_clips}
        return self.inherited | set(map(recording_id, paths)) | {source_id(clip.path) for clip in self.noise.files}

    def fingerprint(self) -> str:
        """A digest of names, sizes, stretches and labels, and of nothing that depends on where the files are."""
        clips = self.training_clips + self.validation.clips
        files = {path: (Path(path).name, _size(path)) for path in {clip.path for clip in clips}}
        digests = [
            digest
            for pool in (*self.pools, self.validation)
            for digest in (pool.origin or _digest(pool.targets), _digest(pool.weights))
        ] + list(map(_digest, self.guides.values()))
        return fingerprint([self.classes, digests, [(*files[clip.path], clip.start, clip.end) for clip in clips]])


def _digest(values: np.ndarray) -> str:
    return fingerprint(np.nan_to_num(values).astype(np.float16).tobytes())


def _size(path: str) -> int:
    return Path(path).stat().st_size if Path(path).exists() else -1


def build_dataset(
    competition: Competition,
    recipe: Recipe,
    fold: Fold,
    noise_dir: StrPath | None = None,
    pseudo: PseudoLabels | None = None,
    strong_labels: StrPath | None = None,
    inherited: frozenset[str] = frozenset(),
    every_class: bool = True,
) -> Dataset:
    """Keep what `fold` holds out away from every use in training. Folds are those of `with_folds`.

    With `every_class`, a class that is nobody's primary label learns from whatever labels it has.
    """
    if competition.recordings.empty:
        raise KitError(
            f"{competition.folder} has no training recordings: {competition.edition.train_table} is missing or empty."
        )
    competition = competition if competition.n_folds else with_folds(competition, recipe.n_folds)
    recordings, soundscapes = competition.recordings, competition.soundscapes
    held, held_scapes = held_out(recordings["fold"], fold), held_out(soundscapes["fold"], fold, repeat=True)
    held_ids, usable = {*recordings["id"][held], *soundscapes["id"][held_scapes]}, soundscapes[~held_scapes]
    windows = competition.windows.merge(usable[["file", "path", "site"]], on="file")
    inherited |= pseudo.seen if pseudo else frozenset()

    allowed = allowed_classes(competition, recipe)
    rare = set(allowed) - set(recordings["primary_label"]) if every_class else set()
    share = recipe.soundscape_share
    if not share:
        windows = windows[[not rare.isdisjoint(labels) for labels in windows["labels"]]] if len(windows) else windows
        share = min(len(rare & set().union(*windows["labels"])) / len(allowed), (1 - recipe.pseudo_share) / 2)
    # Such a class is a target wherever it is a secondary label, and that recording always trains.
    rare -= set().union(*windows["labels"])
    held = held & np.array([rare.isdisjoint(labels) for labels in recordings["secondary_labels"]])
    taught = {*recordings["primary_label"][~held], *(pseudo.taught if pseudo else ())}.union(*windows["labels"])
    taught |= rare & set().union(*recordings["secondary_labels"])
    classes = [name for name in allowed if name in taught]
    if not classes:
        raise KitError(f"None of the recipe's classes ({listing(allowed)}) has a label in {competition.folder}.")

    wanted = recordings["primary_label"].isin(allowed).to_numpy() | (not recipe.radius_km)
    pools, shares = [_focal_pool(recordings[~held & wanted], classes, recipe, rare)], []
    if share and len(windows):
        labels = label_matrix(windows["labels"], classes)
        pools.append(_window_pool(windows, labels, recipe, _window_chances(windows, labels) ** recipe.balance))
        shares.append(share)
    if pseudo:
        rows = pseudo.windows.reset_index().merge(usable[["file", "path"]], on="file")
        if rows.empty:
            raise KitError(
                f"None of the pseudo-labelled soundscapes is in {competition.folder} and outside fold {fold}."
            )
        targets = pseudo.targets[np.ix_(rows["index"], [competition.classes.index(name) for name in classes])]
        targets = np.where(np.isin(classes, pseudo.taught), targets, np.nan)
        pools.append(replace(_window_pool(rows, targets, recipe, np.ones(len(rows))), origin=pseudo.origin))
        shares.append(recipe.pseudo_share)

    if "extra" in recordings:  # whoever judges this run knows only the competition's recordings of that recordist
        is_extra = recordings["extra"].to_numpy(bool)
        inherited |= set(recordings["id"][~is_extra & recordings["group"].isin(recordings["group"][is_extra & ~held])])
        wanted = wanted & ~is_extra
    new = held & wanted & unseen(recordings, inherited | set(recordings["id"][~held]))
    if inherited and held.any() and not (new.any() or (held_scapes & unseen(soundscapes, inherited)).any()):
        print(f"Nothing can score this run: its teachers or weights have seen fold {fold}. Take those of that fold.")
    validation = seeded_sample(recordings[new], recipe.validation_clips)
    return Dataset(
        classes,
        competition.taxonomy["class_name"][classes].isin([*STEADY_TAXA, "Unknown"]).to_numpy(),
        pools,
        [1 - sum(shares) + 1e-9, *shares],
        _focal_pool(validation, classes, recipe.replace(place=(), radius_km=0, distance_power=0), rare),
        gather_noise(competition, recipe, held_scapes, held_ids, classes, noise_dir),
        _read_guides(strong_labels, recordings) if recipe.presence_guided else {},
        inherited,
    )


def allowed_classes(competition: Competition, recipe: Recipe) -> list[str]:
    """The competition's classes, or a specialist's: by the recipe's `classes`, `taxa` and `radius_km`."""
    taxa, spell = competition.taxonomy["class_name"][competition.classes], ClassFinder(competition.names).spell
    named = {spell(name) for name in recipe.classes}
    for name in named:
        check_choice("class", name, competition.classes)
    for taxon in recipe.taxa:
        check_choice("taxon", taxon.capitalize(), set(taxa))
        named.update(taxa.index[taxa == taxon.capitalize()])
    near = geography.species_near(competition.recordings, recipe.place, recipe.radius_km) if recipe.radius_km else taxa
    return [name for name in competition.classes if name in near and (name in named or not named)]


def _focal_pool(recordings: pd.DataFrame, classes: list[str], recipe: Recipe, rare: set[str]) -> Pool:
    """A clip per recording, or per stretch that corrections leave of it."""
    primary = label_matrix(([name] for name in recordings["primary_label"]), classes)
    secondary = np.where(np.isin(classes, list(rare)), 1, recipe.secondary_target).astype(np.float32)
    targets = np.maximum(primary, secondary * label_matrix(recordings["secondary_labels"], classes))
    chances = recordings.groupby("primary_label")["path"].transform("size").to_numpy(float) ** -recipe.balance
    if (others := ~primary.any(axis=1)).any() and not others.all():  # a specialist learns to ignore them
        chances[others] *= _OTHERS_SHARE / (1 - _OTHERS_SHARE) * chances[~others].sum() / chances[others].sum()
    weights = np.ones(len(recordings)) * np.asarray(recordings.get("weight", 1.0))
    if recipe.distance_power:
        weights *= geography.distance_weights(recordings, recipe.place, recipe.distance_power)
    stretches = list(recordings.get("stretches", [[(0.0, math.inf)]] * len(recordings)))
    clips = [Clip(path, *stretch) for path, own in zip(recordings["path"], stretches) for stretch in own]
    rows = np.repeat(np.arange(len(recordings)), np.array([len(own) for own in stretches], int))
    lengths = np.array([min(clip.end - clip.start, 1e9) for clip in clips])
    return Pool(clips, targets[rows], chances[rows] * (lengths / np.bincount(rows, lengths)[rows]), weights[rows])


def _window_chances(windows: pd.DataFrame, labels: np.ndarray) -> np.ndarray:
    """Chances that make every class as likely as any other, and every site of a class. No call counts as one."""
    present = pd.DataFrame(np.column_stack([labels, ~labels.any(axis=1)]))
    by_site = present.groupby(windows["site"].to_numpy())
    return (present / (by_site.transform("sum") * by_site.any().sum())).sum(axis=1).to_numpy(float)


def _window_pool(windows: pd.DataFrame, targets: np.ndarray, recipe: Recipe, chances: np.ndarray) -> Pool:
    """A clip per window, with as many adjoining ones as the excerpt has room for, and their labels united."""
    paths, starts, ends = (windows[name].to_numpy() for name in ("path", "start", "end"))
    last = np.arange(len(windows))
    adjoins = np.r_[(paths[1:] == paths[:-1]) & (starts[1:] == ends[:-1]), False]
    united = targets.astype(np.float32)
    for _ in range(1, math.floor(recipe.excerpt_s / (ends - starts).max())):
        last = last + adjoins[last]
        united = np.maximum(united, targets[last])
    clips = [Clip(*clip) for clip in zip(paths, starts.tolist(), ends[last].tolist())]
    return Pool(clips, united, chances, np.ones(len(clips)))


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
