"""Building a `Dataset`: what one fold of a recipe may learn from, in any role. No audio is decoded here."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, check_choice, listing
from kitlib.competition import geography
from kitlib.competition.folds import Fold, seeded_sample
from kitlib.competition.labels import label_matrix
from kitlib.competition.origins import ANY_FOCAL, Door, Marks, unseen
from kitlib.competition.reader import Competition
from kitlib.competition.species import ClassFinder
from kitlib.competition.split import with_folds
from kitlib.experiments.noise import STEADY_TAXA, gather_noise
from kitlib.files.storage import StrPath
from kitlib.files.tables import numbers, read_table, refuse_cells, seconds
from kitlib.recipes import Recipe
from kitlib.teachers.pseudo_labels import PseudoLabels
from kitlib.training.clips import Clip
from kitlib.training.dataset import Dataset, Pool

_OTHERS_SHARE = 0.25  # of a specialist's focal examples


def build_dataset(
    competition: Competition,
    recipe: Recipe,
    fold: Fold,
    noise_dir: StrPath | None = None,
    pseudo: PseudoLabels | None = None,
    strong_labels: StrPath | None = None,
    inherited: Marks = frozenset(),
    every_class: bool = True,
) -> Dataset:
    """Keep what `fold` holds out away from every use in training. Folds are those of `with_folds`.

    `inherited` is what the starting weights and the teachers have seen.
    With `every_class`, a class that is nobody's primary label learns from whatever labels it has.
    """
    if competition.recordings.empty:
        table = competition.edition.train_table
        raise KitError(f"{competition.folder} has no training recordings: {table} is missing or empty.")
    competition = competition if competition.n_folds else with_folds(competition, recipe.n_folds)
    door = Door(competition, fold)
    recordings = competition.recordings
    trains = door.recordings
    soundscapes = competition.soundscapes[door.soundscapes]

    allowed = _allowed_classes(competition, recipe)
    unrecorded = set(allowed) - set(recordings["primary_label"]) if every_class else set()
    windows, window_share = _labelled_windows(competition, soundscapes, recipe, unrecorded, len(allowed))
    # A class with no other label is a target wherever it is a secondary label, and that recording always trains.
    only_secondary = unrecorded.difference(*windows["labels"])
    trains = trains | np.array([not only_secondary.isdisjoint(labels) for labels in recordings["secondary_labels"]])
    taught = {*recordings["primary_label"][trains], *(pseudo.taught if pseudo else ())}.union(*windows["labels"])
    taught |= only_secondary & set().union(*recordings["secondary_labels"])
    classes = [name for name in allowed if name in taught]
    if not classes:
        raise KitError(f"None of the recipe's classes ({listing(allowed)}) has a label in {competition.folder}.")

    is_near = recordings["primary_label"].isin(allowed).to_numpy() | (not recipe.radius_km)
    pools = [_focal_pool(recordings[trains & is_near], classes, recipe, only_secondary)]
    shares = []
    if window_share and len(windows):
        labels = label_matrix(windows["labels"], classes)
        pools.append(_window_pool(windows, labels, recipe, _window_chances(windows, labels) ** recipe.balance))
        shares.append(window_share)
    if pseudo:
        pools.append(_pseudo_pool(pseudo, soundscapes, classes, recipe))
        shares.append(recipe.pseudo_share)
    noise = gather_noise(competition, recipe, door, classes, noise_dir)

    inherited = door.origins.inherit(inherited | (pseudo.seen if pseudo else frozenset()))
    is_new = ~trains & ~door.is_extra & unseen(recordings, inherited | set(recordings["id"][trains]))
    _warn_if_unscorable(competition, door, inherited, fold)
    held_out = seeded_sample(recordings[is_new & is_near], recipe.validation_clips)
    dataset = Dataset(
        classes,
        may_be_steady=competition.taxonomy["class_name"][classes].isin([*STEADY_TAXA, "Unknown"]).to_numpy(),
        pools=pools,
        shares=[1 - sum(shares) + 1e-9, *shares],
        validation=_focal_pool(
            held_out, classes, replace(recipe, place=(), radius_km=0, distance_power=0), only_secondary
        ),
        noise=noise,
        guides=_read_guides(strong_labels, recordings) if recipe.presence_guided else {},
        seen=inherited,
    )
    return replace(dataset, seen=inherited | door.origins.of(clip.path for clip in dataset.training_clips))


def _warn_if_unscorable(competition: Competition, door: Door, inherited: Marks, fold: Fold) -> None:
    recordings = competition.recordings
    soundscapes = competition.soundscapes
    new_recordings = ~door.recordings & ~door.is_extra & unseen(recordings, inherited) & (ANY_FOCAL not in inherited)
    held_out = ~door.soundscapes & soundscapes["labelled"]
    new_soundscapes = held_out & unseen(soundscapes, inherited)
    if inherited and fold != "all" and not new_recordings.any() and not new_soundscapes.any():
        print(f"Nothing can score this run: its teachers or weights may have seen all of fold {fold}.")
    elif new_soundscapes.sum() < held_out.sum():
        print(
            f"Fold {fold} holds out {held_out.sum()} labelled soundscapes by {competition.group_by}, but only "
            f"{new_soundscapes.sum()} are new to its teachers and weights. Give those the same fold and group_by."
        )


def _allowed_classes(competition: Competition, recipe: Recipe) -> list[str]:
    """The competition's classes, or a specialist's: by the recipe's `classes`, `taxa` and `radius_km`."""
    taxa = competition.taxonomy["class_name"][competition.classes]
    named = set(map(ClassFinder(competition.names).spell, recipe.classes))
    for name in named:
        check_choice("class", name, competition.classes)
    for taxon in recipe.taxa:
        check_choice("taxon", taxon.capitalize(), set(taxa))
        named.update(taxa.index[taxa == taxon.capitalize()])
    near = geography.species_near(competition.recordings, recipe.place, recipe.radius_km) if recipe.radius_km else taxa
    return [name for name in competition.classes if name in near and (name in named or not named)]


def _labelled_windows(
    competition: Competition, soundscapes: pd.DataFrame, recipe: Recipe, unrecorded: set[str], n_classes: int
) -> tuple[pd.DataFrame, float]:
    """The windows to learn from, and their share. Without a `soundscape_share`, those of `unrecorded` classes."""
    windows = competition.windows.merge(soundscapes[["file", "path", "site"]], on="file")
    if recipe.soundscape_share:
        return windows, recipe.soundscape_share
    windows = windows[np.array([not unrecorded.isdisjoint(labels) for labels in windows["labels"]], bool)]
    found = unrecorded & set().union(*windows["labels"])
    return windows, min(len(found) / n_classes, (1 - recipe.pseudo_share) / 2)


def _focal_pool(recordings: pd.DataFrame, classes: list[str], recipe: Recipe, only_secondary: set[str]) -> Pool:
    """A clip per recording, or per stretch that corrections leave of it."""
    primary = label_matrix(([name] for name in recordings["primary_label"]), classes)
    by_class = np.where(np.isin(classes, list(only_secondary)), 1, recipe.secondary_target)
    by_recording = recordings.reindex(columns=["secondary_target"]).to_numpy(float)
    secondary_target = np.fmax(by_class, by_recording).astype(np.float32)
    targets = np.maximum(primary, secondary_target * label_matrix(recordings["secondary_labels"], classes))
    class_size = recordings.groupby("primary_label")["path"].transform("size").to_numpy(float)
    chances = class_size**-recipe.balance
    others = ~primary.any(axis=1)
    if others.any() and not others.all():  # a specialist learns to ignore them
        chances[others] *= _OTHERS_SHARE / (1 - _OTHERS_SHARE) * chances[~others].sum() / chances[others].sum()
    weights = np.ones(len(recordings)) * np.asarray(recordings.get("weight", 1.0))
    if recipe.distance_power:
        weights *= geography.distance_weights(recordings, recipe.place, recipe.distance_power)
    stretches = list(recordings.get("stretches", [[(0.0, math.inf)]] * len(recordings)))
    clips = [Clip(path, *stretch) for path, kept in zip(recordings["path"], stretches) for stretch in kept]
    rows = np.repeat(np.arange(len(recordings)), np.array(list(map(len, stretches)), int))
    lengths = np.array([min(clip.end - clip.start, 1e9) for clip in clips])
    share_of_recording = lengths / np.bincount(rows, lengths)[rows]
    return Pool(clips, targets[rows], chances[rows] * share_of_recording, weights[rows])


def _pseudo_pool(pseudo: PseudoLabels, soundscapes: pd.DataFrame, classes: list[str], recipe: Recipe) -> Pool:
    """A window whose targets are all NaN is not used."""
    is_kept = ~np.isnan(pseudo.targets).all(axis=1)
    windows = pseudo.windows[is_kept].reset_index().merge(soundscapes[["file", "path"]], on="file")
    if windows.empty:
        raise KitError("None of the pseudo-labelled windows is in this competition's soundscapes and outside the fold.")
    targets = pseudo.targets[np.ix_(windows["index"], [pseudo.classes.index(name) for name in classes])]
    targets = np.where(np.isin(classes, pseudo.taught), targets, np.nan)
    # Each class gets as many draws as any other, and most of them go to the windows where it is surest.
    sureness = np.nan_to_num(targets).astype(np.float32) ** 2
    chances = (sureness @ (1 / (sureness.sum(axis=0) + 1e-3)) + 1e-9).astype(float) ** recipe.pseudo_balance
    return replace(_window_pool(windows, targets, recipe, chances), origin=pseudo.origin)


def _window_chances(windows: pd.DataFrame, labels: np.ndarray) -> np.ndarray:
    """Chances that make every class as likely as any other, and every site of a class. No call counts as one."""
    present = pd.DataFrame(np.column_stack([labels, ~labels.any(axis=1)]))
    by_site = present.groupby(windows["site"].to_numpy())
    return (present / (by_site.transform("sum") * by_site.any().sum())).sum(axis=1).to_numpy(float)


def _window_pool(windows: pd.DataFrame, targets: np.ndarray, recipe: Recipe, chances: np.ndarray) -> Pool:
    """A clip per window, with as many adjoining ones as the excerpt has room for, and their labels united."""
    paths, starts, ends = (windows[name].to_numpy() for name in ("path", "start", "end"))
    last = np.arange(len(windows))
    next_adjoins = np.r_[(paths[1:] == paths[:-1]) & (starts[1:] == ends[:-1]), False]
    united = targets.astype(np.float32)
    for _ in range(1, math.floor(recipe.excerpt_s / (ends - starts).max())):
        last = last + next_adjoins[last]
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
