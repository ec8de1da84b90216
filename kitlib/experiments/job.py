"""Carrying out a run: from the starting model to the export, within the time limit."""

import contextlib
import copy
import dataclasses
import functools
import gc
import json
import shutil
import sys
import tempfile
import time
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timm.layers import DropPath
from torch.optim.swa_utils import update_bn

from kitlib import workspace
from kitlib.base.errors import KitError
from kitlib.experiments.folder import RunFolder
from kitlib.experiments.launch import gather, run_distributed, torchrun_world
from kitlib.experiments.own_parts import has_own_network
from kitlib.experiments.weights import load_weights
from kitlib.export.to_onnx import export
from kitlib.inference.network import NetworkSpec
from kitlib.inference.run import Run, work_of
from kitlib.models.any_model import AnyModel
from kitlib.models.build import build_model
from kitlib.models.model import Model
from kitlib.recipes import Recipe
from kitlib.teachers.probe import Prober
from kitlib.teachers.teacher import TeacherOutputs, Teachers
from kitlib.training.checkpoint import TrainingState, checkpoint_step, save_tensors
from kitlib.training.clips import ClipReader
from kitlib.training.dataset import Dataset
from kitlib.training.loader import Loader
from kitlib.training.loop import Callback, Trainer
from kitlib.training.losses import LOSSES, Loss, softmax
from kitlib.training.world import World

_CLOSING_S = 10  # for the last checkpoint, and for a notebook to start its kernel and draw its curves


@dataclass(frozen=True)
class Job:
    folder: RunFolder
    recipe: Recipe
    seed: int
    dataset: Dataset
    weights: Path | None
    teachers: Teachers | None
    deadline: float  # by `time.monotonic`
    own_parts: dict[str, Any]
    callback: Callback | None

    @property
    def loss(self) -> Loss:
        return self.own_parts.get("loss", LOSSES[self.recipe.loss])


class _Trained(NamedTuple):
    """What the first of a run's processes hands back, beside the files that it has exported."""

    state: TrainingState
    unreadable: dict[str, str]
    spec: NetworkSpec


def run_job(job: Job, processes: int, prober: Prober | None = None) -> Run:
    """Claim the run's folder, so that no second training can touch it, and fill it unless the run is finished.

    Under torchrun, its processes are the ones, and the first holds the claim.
    """
    with torchrun_world() as world, job.folder.claim() if world.rank == 0 else contextlib.nullcontext() as run:
        if not world.broadcast(run and run.info["state"] == "finished"):
            if not prober:
                _fit_network(job, processes, world)
            elif world.rank == 0:
                _fit_probe(job, prober)
        return Run(job.folder.path, world.broadcast(run and Run.open(job.folder.path).info))  # type: ignore[arg-type]


def _fit_network(job: Job, processes: int, world: World) -> None:
    with tempfile.TemporaryDirectory() as scratch, _naming_the_checkpoint(job.folder.checkpoint):
        # A callback may hold an open file or a connection, so it stays in this process.
        work = functools.partial(_train, dataclasses.replace(job, callback=None), Path(scratch))
        trained = work(world, job.callback) if world.size > 1 else run_distributed(work, processes, job.callback)
        if trained:
            copy_export = functools.partial(_copy_export, Path(scratch), trained.spec)
            job.folder.store(trained.state, trained.unreadable, copy_export)
    if torch.cuda.is_initialized():
        gc.collect()  # recorded graphs hold their memory in a reference cycle


def _copy_export(source: Path, spec: NetworkSpec, folder: Path) -> NetworkSpec:
    for path in source.iterdir():
        shutil.copyfile(path, folder / path.name)
    return spec


@contextlib.contextmanager
def _naming_the_checkpoint(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except Exception:
        if step := checkpoint_step(checkpoint):
            print(f"Training failed. Run it again to go on from step {step:,}, in {checkpoint}.", file=sys.stderr)
        raise


def _train(job: Job, export_folder: Path, world: World, callback: Callback | None) -> _Trained | None:
    """One process's part. The first exports the result."""
    recipe = job.recipe
    dataset = job.dataset
    checkpoint = job.folder.checkpoint
    if recipe.batch_size % world.size:
        raise KitError(f"batch_size={recipe.batch_size} cannot be shared evenly among {world.size} processes.")
    if world.broadcast(checkpoint.exists()) != checkpoint.exists():
        raise KitError(f"To resume, every machine must see {job.folder.path}. Put it on a shared disk, or copy it.")
    if "model" in job.own_parts:  # its front end subtracts no median, so it must train at the recordings' own levels
        recipe = dataclasses.replace(recipe, median="off")
    deadline = job.deadline
    if job.teachers:
        began = time.monotonic()
        dataset = dataclasses.replace(dataset, soft_targets=_shared_teacher_pass(job, job.teachers, world))
        deadline += time.monotonic() - began
    paths = [clip.path for clip in dataset.training_clips + dataset.validation.clips]
    loader = Loader(dataset, recipe, job.seed, ClipReader(paths, work_of(job.folder.path)))
    augmentation = job.own_parts.get("augmentation")
    trainer = Trainer(_starting_model(job), loader, job.loss, augmentation, checkpoint, world, callback)

    kept_s = 1.5 * _try_export(trainer) + _CLOSING_S
    session_end = time.monotonic() + 60 * workspace.minutes_left()
    trainer.fit(deadline - kept_s, session_end - kept_s)
    unreadable = dict(ChainMap(*gather(loader.reader.unreadable, world)))
    if world.rank > 0:
        return None
    if len(dataset.pools) == 1 and not has_own_network(job.own_parts):
        # Nearly every focal example holds one of the classes, and most sounds of a soundscape are none of them.
        trainer.best_model.get_parameter("predictor.classifier.bias").data[: len(dataset.classes)] -= recipe.caution
    seen = json.dumps(sorted(dataset.seen))
    save_tensors(export_folder / "model.safetensors", trainer.best_model.state_dict(), {"kitlib_seen": seen})
    spec = export(trainer.best_model, recipe, dataset.classes, export_folder, trainer.first_batch.waves[0].numpy())
    return _Trained(trainer.state, unreadable, dataclasses.replace(spec, softmax=job.loss is softmax))


def _try_export(trainer: Trainer) -> float:
    """Show before training that the model can be exported. Returns the seconds that this takes."""
    began = time.monotonic()
    waves = trainer.first_batch.waves
    trial = copy.deepcopy(trainer.model)
    # Without its batch norms' statistics, a deep network's logits vanish or explode, and say nothing of the export.
    for layer in trial.modules():
        if isinstance(layer, DropPath):  # a block that all few examples skip would leave another network's statistics
            layer.drop_prob = 0
    update_bn([waves[:4]], trial, trainer.world.device)
    with tempfile.TemporaryDirectory() as scratch:
        export(trial, trainer.recipe, trainer.loader.dataset.classes, Path(scratch), waves[0].numpy())
    return time.monotonic() - began


def _shared_teacher_pass(job: Job, teachers: Teachers, world: World) -> TeacherOutputs:
    """Each process scores its share of the recordings on its own device, and all get the whole."""
    paths = list(dict.fromkeys(clip.path for pool in job.dataset.pools for clip in pool.clips))
    own_paths = paths[world.rank :: world.size] or paths
    share = TeacherOutputs.compute(teachers, own_paths, job.dataset.classes, work_of(job.folder.path))
    shares = gather(share, world)
    embeddings = dict(ChainMap(*(share.embeddings for share in shares)))
    logits = dict(ChainMap(*(share.logits for share in shares)))
    return dataclasses.replace(share, embeddings=embeddings, logits=logits)


def _starting_model(job: Job) -> AnyModel:
    torch.manual_seed(job.seed)
    resuming = job.folder.checkpoint.exists()
    classes = job.dataset.classes
    pretrained = job.recipe.pretrained and not resuming and not job.weights
    model = build_model(
        job.recipe, len(classes), pretrained, job.own_parts.get("predictor"), job.own_parts.get("model")
    )
    if isinstance(model, Model) and model.steady:
        model.steady.classes.copy_(torch.tensor(job.dataset.may_be_steady))
    if job.weights and not resuming:
        load_weights(model, job.weights, classes)
    return model


def _fit_probe(job: Job, prober: Prober) -> None:
    began = time.monotonic()
    spec, row = prober.fit(job.dataset)
    if job.callback:
        job.callback(row)
    state = TrainingState(done=1, seconds=time.monotonic() - began, history=[row])
    job.folder.store(state, {}, functools.partial(_link_network, prober.teacher.embedder.onnx_path, spec))


def _link_network(source: Path, spec: NetworkSpec, folder: Path) -> NetworkSpec:
    try:
        (folder / "model.onnx").hardlink_to(source)  # Perch has 400 MB
    except OSError:
        shutil.copyfile(source, folder / "model.onnx")
    return spec
