"""What makes a run this run: its settings, fold, seed, data, starting weights, teachers, and the user's own code.

Two digests stand for what is too large to store: `data`, of a run's examples, and `family`, of its experiment.
"""

import math
from pathlib import Path

import numpy as np

from kitlib.base.errors import listing
from kitlib.competition.folds import default_grouping
from kitlib.competition.reader import Competition
from kitlib.experiments.own_parts import behaviour, doubt
from kitlib.files.storage import fingerprint
from kitlib.inference.run_info import RunInfo, is_sized_by_time
from kitlib.recipes import Recipe
from kitlib.training.dataset import Dataset

_SAME_MINUTES = 1.25  # a ratio


def data_digest(dataset: Dataset) -> str:
    """Of names, sizes, stretches and labels, and of nothing that depends on where the files are."""
    clips = dataset.training_clips + dataset.validation.clips
    files = {path: (Path(path).name, _size(Path(path))) for path in {clip.path for clip in clips}}
    labels = []
    for pool in (*dataset.pools, dataset.validation):
        labels += [pool.origin or _digest(pool.targets), _digest(pool.weights)]
    labels += map(_digest, dataset.guides.values())
    return fingerprint([dataset.classes, labels, [(*files[clip.path], clip.start, clip.end) for clip in clips]])


def family_digest(info: RunInfo, recipe: Recipe, competition: Competition, sources: dict[str, object]) -> str:
    """Of all that the folds and the refit of one experiment share. `sources` names what else it learns from."""
    recordings = competition.recordings.filter(["id", "primary_label", "secondary_labels", "weight", "stretches"])
    tables = (recordings, competition.windows, competition.soundscapes["id"])
    labels = fingerprint([competition.classes, *(table.to_numpy().tolist() for table in tables)])
    minutes = info["minutes"] if recipe.finish_in_time or not info["recipe"]["steps"] else None
    settings = recipe.changes() | {"n_folds": info["n_folds"], "group_by": competition.group_by}
    # These go without saying, as they did for stored runs.
    if info["n_folds"] == 10:
        del settings["n_folds"]
    if competition.group_by in ("", default_grouping(competition.soundscapes)):
        del settings["group_by"]
    if recipe.epochs:
        settings.pop("steps", None)  # they follow from the fold's size
    parts = {name: behaviour(part) for name, part in info["custom"].items()}
    # The empty slot keeps the digest that stored runs have, so that new folds join them.
    return fingerprint([settings, info["seed"], parts, {}, sources | {"data": labels, "minutes": minutes}])


def difference(stored: RunInfo, asked: RunInfo) -> str:
    """How a stored run differs from the one that is asked for, in words; empty if at most its own code does."""
    theirs, ours = (
        {**info, **info["recipe"], "n_folds": info["n_folds"], "own parts": sorted(info["custom"])}
        for info in (stored, asked)
    )
    keys = [*Recipe.names(), "fold", "seed", "own parts", "weights", "teacher_digests"]
    if stored["group_by"]:
        keys.append("group_by")
    changes = [f"{key} {theirs.get(key)!r} -> {ours[key]!r}" for key in keys if theirs.get(key) != ours[key]]
    if stored["state"] == "finished" and is_sized_by_time(stored):
        before, now = (info["minutes"] or math.inf for info in (stored, asked))
        if max(before, now) > _SAME_MINUTES * min(before, now):
            changes.append(f"max_minutes {before:.3g} -> {now:.3g}")
    if changes:
        return listing(changes)
    return "its recordings, labels or noise differ" if stored["data"] != asked["data"] else ""


def code_doubts(stored: RunInfo, asked: RunInfo) -> list[str]:
    """Why each own part may have changed."""
    causes = {name: doubt(stored["custom"][name], part) for name, part in asked["custom"].items()}
    return [f"your {name} {cause}" for name, cause in causes.items() if cause]


def _digest(values: np.ndarray) -> str:
    return fingerprint(np.nan_to_num(values).astype(np.float16).tobytes())


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else -1
