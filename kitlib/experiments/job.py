"""Carrying out a run, in each of its processes: from the starting model to the export, within the time limit."""

import contextlib
import copy
import dataclasses
import functools
import gc
import json
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.optim.swa_utils import update_bn

from kitlib import workspace
from kitlib.base.errors import KitError
from kitlib.experiments.folder import RunFolder
from kitlib.experiments.weights import load_weights
from kitlib.export.to_onnx import export
from kitlib.inference.network import NetworkSpec
from kitlib.inference.run import Run, work_of
from kitlib.models.any_model import AnyModel
from kitlib.models.build import build_model
from kitlib.models.model import Model
from kitlib.recipes import Recipe
from kitlib.teachers.probe import fit_probe
from kitlib.teachers.teacher import TeacherOutputs, Teachers
from kitlib.training.checkpoint import save_tensors
from kitlib.training.clips import Clip, ClipReader
from kitlib.training.dataset import Dataset
from kitlib.training.distributed import World
from kitlib.training.loader import Loader
from kitlib.training.loop import Callback, Trainer
from kitlib.training.losses import LOSSES, Loss, softmax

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


def run_job(job: Job, world: World) -> Run:
    """One process's part. The first holds the run's lock, so that no second training can touch its folder."""
    if job.recipe.batch_size % world.size:
        raise KitError(f"batch_size={job.recipe.batch_size} cannot be shared evenly among {world.size} processes.")
    with job.folder.claim() if world.rank == 0 else contextlib.nullcontext() as run:
        if not world.broadcast(run and run.info["state"] == "finished"):
            fit = _fit_probe if job.recipe.predictor == "probe" else _fit_network
            fit(job, world)
            if world.device.type == "cuda":
                gc.collect()  # recorded graphs hold their memory in a reference cycle
        return Run(job.folder.path, world.broadcast(run and Run.open(job.folder.path).info))  # type: ignore[arg-type]


def _fit_network(job: Job, world: World) -> None:
    recipe = job.recipe
    dataset = job.dataset
    checkpoint = job.folder.checkpoint
    if world.broadcast(checkpoint.exists()) != checkpoint.exists():
        raise KitError(f"To resume, every machine must see {job.folder.path}. Put it on a shared disk, or copy it.")
    if "model" in job.own_parts:  # its front end subtracts no median, so it must train at the recordings' own levels
        recipe = dataclasses.replace(recipe, median="off")
    deadline = job.deadline
    if job.teachers:
        began = time.monotonic()
        dataset = dataclasses.replace(dataset, soft_targets=_teacher_outputs(job, job.teachers, []))
        deadline += time.monotonic() - began
    paths = [clip.path for clip in dataset.training_clips + dataset.validation.clips]
    loader = Loader(dataset, recipe, job.seed, ClipReader(paths, work_of(job.folder.path)))
    model = _starting_model(job)
    waves = loader.batch(0).waves
    excerpt = waves[0].numpy()
    trainer = Trainer(model, loader, job.loss, job.own_parts.get("augmentation"), checkpoint, world, job.callback)

    def export_into(folder: Path) -> NetworkSpec:
        seen = json.dumps(sorted(dataset.seen))
        save_tensors(folder / "model.safetensors", trainer.best_model.state_dict(), {"kitlib_seen": seen})
        spec = export(trainer.best_model, recipe, dataset.classes, folder, excerpt)
        return dataclasses.replace(spec, softmax=job.loss is softmax)

    # A trial shows now that the model can be exported, and how much time to keep for it.
    began = time.monotonic()
    trial = copy.deepcopy(model)
    # Without its batch norms' statistics, a deep network's logits vanish or explode, and say nothing of the export.
    update_bn([waves[:4]], trial, world.device)
    with tempfile.TemporaryDirectory() as scratch:
        export(trial, recipe, dataset.classes, Path(scratch), excerpt)
    del trial
    kept_s = 1.5 * (time.monotonic() - began) + _CLOSING_S
    session_end = time.monotonic() + 60 * workspace.minutes_left()
    trainer.fit(deadline - kept_s, session_end - kept_s)
    if world.rank == 0:
        job.folder.store(trainer.state, loader.reader.unreadable, export_into)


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


def _fit_probe(job: Job, world: World) -> None:
    assert job.teachers
    if len(job.teachers.runs) > 1:
        raise KitError(f"A probe reads one run, but its teacher has {len(job.teachers.runs)}. Name one of them.")
    embedder = job.teachers.runs[0].embedder
    outputs = _teacher_outputs(job, job.teachers, job.dataset.validation.clips + job.dataset.noise.soundscapes)
    spec, state = fit_probe(job.dataset, outputs, embedder.spec, job.recipe, job.loss, job.seed)
    for row in state.history if job.callback else ():
        job.callback(row)  # type: ignore[misc]
    job.folder.store(state, {}, functools.partial(_link_network, embedder.onnx_path, spec))


def _link_network(source: Path, spec: NetworkSpec, folder: Path) -> NetworkSpec:
    try:
        (folder / "model.onnx").hardlink_to(source)  # Perch has 400 MB
    except OSError:
        shutil.copyfile(source, folder / "model.onnx")
    return spec


def _teacher_outputs(job: Job, teachers: Teachers, further: list[Clip]) -> TeacherOutputs:
    """For the examples, and for `further` clips."""
    clips = [clip for pool in job.dataset.pools for clip in pool.clips] + further
    return TeacherOutputs.compute(
        teachers, (clip.path for clip in clips), job.dataset.classes, work_of(job.folder.path)
    )
