"""Training a run: its identity, its folder, its time limit and its export."""

import functools
import math
import shutil
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kitlib.base.errors import KitError
from kitlib.base.settings import Positive, Whole, checked
from kitlib.competition.folds import Fold
from kitlib.competition.reader import Competition
from kitlib.export.to_onnx import export
from kitlib.files import audio
from kitlib.files.storage import (
    StrPath,
    atomic_folder,
    file_digest,
    fingerprint,
    recover,
    refuse_inside,
    write_document,
    write_manifest,
)
from kitlib.inference.run import Run, runs_in
from kitlib.models.build import MakePredictor, build_model
from kitlib.models.geometry import measure_geometry
from kitlib.models.model import Model
from kitlib.models.weights import load_checkpoint, load_earlier_run
from kitlib.recipes import Recipe, get_recipe
from kitlib.spectrogram import Geometry
from kitlib.training.checkpoint import checkpoint_step, save_tensors
from kitlib.training.clips import ClipReader
from kitlib.training.dataset import Dataset, build_dataset
from kitlib.training.distributed import World, run_distributed
from kitlib.training.identity import describe_code, difference
from kitlib.training.loader import Loader
from kitlib.training.loop import Augmentation, Trainer
from kitlib.training.losses import LOSSES, Loss, softmax

DEFAULT_MINUTES = 10  # for a recipe that is sized by time
_CLOSING_S = 10  # for the last checkpoint, and for a notebook to start its kernel and draw its curves
CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class _Job:
    folder: Path
    recipe: Recipe
    dataset: Dataset
    info: dict[str, Any]
    weights: Path | None
    deadline: float
    predictor: MakePredictor | None
    loss: Loss | None
    augmentation: Augmentation | None


def train(
    competition: Competition,
    recipe: str | Recipe,
    folder: StrPath,
    *,
    fold: Fold = 0,
    seed: int = 0,
    noise_dir: StrPath | None = None,
    max_minutes: float | None = None,
    started: float | None = None,
    weights: StrPath | None = None,
    pseudo_labels: StrPath | None = None,
    strong_labels: StrPath | None = None,
    resume_from: Sequence[StrPath] = (),
    processes: int = 1,
    predictor: MakePredictor | None = None,
    loss: Loss | None = None,
    augmentation: Augmentation | None = None,
) -> Run:
    """Train and export a run in `folder`. The same finished run is skipped, an unfinished one resumed, another refused.

    Parameters
    ----------
    fold : the fold to hold out, or "all" for a final refit.
    max_minutes : for all of the call, counted from `started` (by `time.monotonic`) or from now.
    weights : an earlier run's folder or a checkpoint file to start from.
    pseudo_labels, strong_labels : what 04_pseudo_label and 02_presence left, for recipes that ask for them.
    resume_from : folders that may hold an earlier part of this run, under the same name.
    processes : distributed processes on this machine, one per GPU.
    predictor : `(bands, outputs)` to a module from (batch, 1, bands, frames) to (batch, outputs, rows, steps).
    loss : `(logits, targets)` to a value per example.
    augmentation : `(waves, targets)` to new ones, after the recipe's own.
    """
    started, folder = started or time.monotonic(), Path(folder).expanduser().absolute()
    recipe = get_recipe(recipe) if isinstance(recipe, str) else recipe
    fold = int(fold) if str(fold).isdigit() else fold
    if fold != "all" and fold not in range(recipe.n_folds):
        raise KitError(f"fold must be 0 to {recipe.n_folds - 1}, or 'all', not {fold!r}.")
    seed = checked("seed", seed, Whole)
    by_default = math.inf if recipe.steps else DEFAULT_MINUTES
    minutes = by_default if max_minutes is None else checked("max_minutes", max_minutes, Positive)
    for data_dir in filter(None, [competition.folder, noise_dir]):
        refuse_inside(folder, data_dir)
    start = _starting_point(Path(weights).expanduser()) if weights else None
    ancestor = Run.open(start) if start and start.is_dir() else None

    inherited = ancestor.seen if ancestor else frozenset[str]()
    dataset = build_dataset(competition, recipe, fold, noise_dir, pseudo_labels, strong_labels, inherited)
    layers = predictor(recipe.bands, 2) if predictor else None
    own_code = {"predictor": layers, "loss": loss, "augmentation": augmentation}
    settings = {
        "recipe": recipe.to_json(),
        "seed": seed,
        "custom": {name: describe_code(code) for name, code in own_code.items() if code is not None},
    }
    identity = settings | {"fold": fold, "data": dataset.fingerprint()}
    identity["weights"] = start and file_digest(start / "model.safetensors" if ancestor else start)
    # What the folds of one member share.
    origin = ancestor.info["family"] if ancestor else identity["weights"]
    family = [settings | {"recipe": recipe.changes()}, competition.classes, bool(dataset.noise), origin]
    info = identity | {
        "identity": fingerprint(identity | {"recipe": recipe.changes()}),
        "family": fingerprint(family),
        "classes": competition.classes,
        "names": competition.names,
    }
    if recipe.noise_mix and not dataset.noise and not dataset.site_noise:
        print("No noise is mixed in: there is no noise_dir, and the recipe uses no labelled no-call windows.")

    job = _Job(folder, recipe, dataset, info, start, started + 60 * minutes, predictor, loss, augmentation)
    return run_distributed(functools.partial(_train_process, job, resume_from), processes)


def _starting_point(weights: Path) -> Path:
    """A run's folder, or an outside checkpoint. A run is always taken whole, so that what it has seen is inherited."""
    if not weights.exists():
        raise KitError(f"The weights {weights} do not exist.")
    in_a_run = (weights.parent / "run.json").exists()
    if in_a_run and weights.name == CHECKPOINT:
        raise KitError(
            f"{weights} only resumes its own run. Let that run export itself, and give `weights` its folder."
        )
    return weights.parent if in_a_run and weights.name == "model.safetensors" else weights


def _claim_folder(job: _Job, resume_from: Sequence[StrPath]) -> None:
    """Leave the furthest copy of this run in its folder, or a new one."""
    recover(job.folder)
    here = [Run.open(job.folder)] if (job.folder / "run.json").exists() else []
    copies = here + [run for root in resume_from for run in runs_in(Path(root)) if run.name == job.folder.name]
    for run in copies:
        if cause := difference(run.info, job.info):
            raise KitError(f"{run.folder} is a different run ({cause}). Choose another name, or delete that folder.")
    best = max(
        copies, key=lambda r: (r.info["state"] == "finished", checkpoint_step(r.folder / CHECKPOINT)), default=None
    )
    job.info.update({key: best.info[key] for key in ("identity", "family")} if best else {})  # its digests stay
    if best not in here:
        with atomic_folder(job.folder, "run") as scratch:
            if best:
                for path in filter(Path.is_file, best.folder.glob("[!.]*")):
                    shutil.copyfile(path, scratch / path.name)
            else:
                write_manifest(scratch, "run", job.info | {"state": "training", "steps": 0})


def _train_process(job: _Job, resume_from: Sequence[StrPath], world: World) -> Run:
    recipe, dataset, leader = job.recipe, job.dataset, world.rank == 0
    if recipe.batch_size % world.size:
        raise KitError(f"batch_size={recipe.batch_size} cannot be shared evenly among {world.size} processes.")
    is_new = not job.folder.exists()
    if leader:
        _claim_folder(job, resume_from)
    if world.broadcast(leader and Run.open(job.folder).info["state"] == "finished"):
        return Run.open(job.folder)
    if world.broadcast((job.folder / CHECKPOINT).exists()) != (job.folder / CHECKPOINT).exists():
        raise KitError(f"To resume, every machine must see {job.folder}. Put it on a shared disk, or copy it.")
    try:
        paths = [clip.path for clip in dataset.training_clips + dataset.validation.clips]
        reader = ClipReader(paths, scan_s=min(60, (job.deadline - time.monotonic()) / 30))
        loader = Loader(dataset, recipe, job.info["seed"], reader)
        model = _starting_model(job)
        geometry = measure_geometry(model.predictor, recipe.bands)
        clip = _probe_clip(loader, geometry)
        trainer = Trainer(
            model, loader, job.loss or LOSSES[recipe.loss], job.augmentation, job.folder / CHECKPOINT, world
        )
        # A trial shows now that the model can be exported, and how much time to keep for it.
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as trial:
            export(model, recipe, dataset.classes, geometry, clip, Path(trial))
        trainer.fit(job.deadline - 1.5 * (time.monotonic() - began) - _CLOSING_S)
    finally:
        if leader and is_new and not (job.folder / CHECKPOINT).exists():
            shutil.rmtree(job.folder)  # nothing was learnt, so the name stays free
    if leader:
        _store(job, trainer, geometry, clip)
    return Run(job.folder, world.broadcast(Run.open(job.folder).info if leader else {}))


def _starting_model(job: _Job) -> Model:
    torch.manual_seed(job.info["seed"])
    resuming, classes = (job.folder / CHECKPOINT).exists(), job.dataset.classes
    model = build_model(job.recipe, len(classes), False if resuming or job.weights else None, job.predictor)
    if job.weights and not resuming:
        if job.weights.is_dir():
            load_earlier_run(model, classes, job.weights / "model.safetensors", Run.open(job.weights).spec.classes)
        else:
            load_checkpoint(model, "" if job.predictor else job.recipe.predictor, job.weights)
    return model


def _probe_clip(loader: Loader, geometry: Geometry) -> np.ndarray:
    """A few seconds of a training recording."""
    recipe = loader.recipe
    shortest = recipe.n_fft + (geometry.shortest_input - 1) * recipe.hop
    if min(recipe.excerpt_s, recipe.context_s) * audio.RATE < shortest + recipe.hop:
        raise KitError(f"This predictor needs excerpt_s and context_s above {shortest / audio.RATE:.2f}.")
    return audio.loop(loader.batch(0).waves[0].numpy(), shortest + 3 * audio.RATE)


def _store(job: _Job, trainer: Trainer, geometry: Geometry, clip: np.ndarray) -> None:
    state, finished = trainer.state, trainer.state.done >= 1
    with atomic_folder(job.folder, "run") as scratch:
        spec = export(trainer.result, job.recipe, job.dataset.classes, geometry, clip, scratch)
        spec = replace(spec, softmax=trainer.loss is softmax)
        save_tensors(scratch / "model.safetensors", trainer.result.state_dict())
        write_document(scratch / "seen.json", {"recordings": sorted(job.dataset.seen)})
        unreadable = {
            "/".join(Path(path).parts[-2:]): cause for path, cause in trainer.loader.reader.unreadable.items()
        }
        results = {
            "state": "finished" if finished else "stopped",
            "steps": state.step,
            "train_seconds": state.seconds,
            "examples_per_second": state.step * job.recipe.batch_size / state.seconds,
            "waiting_share": state.waited / state.seconds,
            "unreadable": unreadable,
            "history": state.history,
            "network": spec.to_json(),
        }
        write_manifest(scratch, "run", job.info | results)
    if finished:
        (job.folder / CHECKPOINT).unlink()
