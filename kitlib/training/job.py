"""Carrying out a run: claiming its folder, keeping its time limit, and exporting it."""

import contextlib
import dataclasses
import gc
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import torch

from kitlib import workspace
from kitlib.base.errors import KitError
from kitlib.export.to_onnx import export
from kitlib.files.storage import StrPath, atomic_folder, lock, recover, write_document, write_manifest
from kitlib.inference.network import NetworkSpec
from kitlib.inference.run import Run, runs_in, work_of
from kitlib.models.any_model import AnyModel
from kitlib.models.build import MakePredictor, build_model
from kitlib.models.model import Model
from kitlib.models.weights import load_weights
from kitlib.recipes import Recipe
from kitlib.training.checkpoint import TrainingState, checkpoint_step, save_tensors
from kitlib.training.clips import ClipReader
from kitlib.training.dataset import Dataset
from kitlib.training.distributed import World
from kitlib.training.identity import difference
from kitlib.training.loader import Loader
from kitlib.training.loop import Augmentation, Callback, Trainer
from kitlib.training.losses import LOSSES, Loss, softmax
from kitlib.training.probe import fit_probe
from kitlib.training.teacher import TeacherOutputs, Teachers

_CLOSING_S = 10  # for the last checkpoint, and for a notebook to start its kernel and draw its curves
CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Job:
    folder: Path
    recipe: Recipe
    dataset: Dataset
    info: dict[str, Any]
    weights: Path | None
    teachers: Teachers | None
    deadline: float
    predictor: MakePredictor | None
    loss: Loss | None
    augmentation: Augmentation | None
    callback: Callback | None


def run_job(job: Job, resume_from: Sequence[StrPath], world: World) -> Run:
    """One process's part. The first holds the run's lock, so that no second training can touch its folder."""
    if job.recipe.batch_size % world.size:
        raise KitError(f"batch_size={job.recipe.batch_size} cannot be shared evenly among {world.size} processes.")
    with contextlib.ExitStack() as held:
        if leader := world.rank == 0:
            try:
                held.enter_context(lock(job.folder).acquire(timeout=0))
            except filelock.Timeout:
                raise KitError(
                    f"Another process is training {job.folder}. Wait for it, or choose another name."
                ) from None
            is_new = not job.folder.exists()
            _claim_folder(job, resume_from)
            if is_new:
                held.callback(_free_name, job.folder)
        if not world.broadcast(leader and Run.open(job.folder).info["state"] == "finished"):
            (_train_probe if job.recipe.predictor == "probe" else _train_network)(job, world)
            if world.device.type == "cuda":
                gc.collect()  # recorded graphs hold their memory in a reference cycle
        return Run(job.folder, world.broadcast(Run.open(job.folder).info if leader else {}))


def _free_name(folder: Path) -> None:
    """If nothing was learnt, nothing stays."""
    if Run.open(folder).info["state"] == "training" and not (folder / CHECKPOINT).exists():
        shutil.rmtree(folder)


def copies_of(folder: Path, resume_from: Sequence[StrPath]) -> list[Run]:
    """The runs of this name: in its folder, and then elsewhere."""
    recover(folder)
    here = [Run.open(folder)] if (folder / "run.json").exists() else []
    return here + [run for root in resume_from for run in runs_in(Path(root)) if run.name == folder.name]


def _claim_folder(job: Job, resume_from: Sequence[StrPath]) -> None:
    """Leave the furthest copy of this run in its folder, or a new one."""
    copies = copies_of(job.folder, resume_from)
    for run in copies:
        if cause := difference(run.info, job.info):
            raise KitError(f"{run.folder} is a different run ({cause}). Choose another name, or delete that folder.")
    best = max(
        copies, key=lambda r: (r.info["state"] == "finished", checkpoint_step(r.folder / CHECKPOINT)), default=None
    )
    if not best or best.folder != job.folder:
        with atomic_folder(job.folder, "run") as scratch:
            if best:
                for path in filter(Path.is_file, best.folder.glob("[!.]*")):
                    shutil.copyfile(path, scratch / path.name)
            else:
                write_manifest(scratch, "run", job.info | {"state": "training", "steps": 0})
    if best:
        job.info.update({key: best.info[key] for key in ("identity", "family")})  # its digests stay
        job.info["member"] = job.info["member"] or best.info.get("member", "")
        if "minutes" not in best.info:
            del job.info["minutes"]  # it keeps the split of 0.1.0
        if best.info.get("network") and not job.dataset.inherited <= best.seen:  # as `weights_seen` now declares
            write_document(job.folder / "seen.json", {"recordings": sorted(best.seen | job.dataset.inherited)})
        if job.info["member"] != best.info.get("member", ""):
            write_document(job.folder / "run.json", best.info | {"member": job.info["member"]})


def _consult(job: Job, teachers: Teachers, validation: bool = False) -> TeacherOutputs:
    pools = [*job.dataset.pools, *[job.dataset.validation] * validation]
    clips = [clip for pool in pools for clip in pool.clips] + job.dataset.noise.soundscapes * validation
    return TeacherOutputs.consult(teachers, (clip.path for clip in clips), job.dataset.classes, work_of(job.folder))


def _train_probe(job: Job, world: World) -> None:
    assert job.teachers
    if len(job.teachers.runs) > 1:
        raise KitError(f"A probe reads one run, but its teacher has {len(job.teachers.runs)}. Name one of them.")
    reader, loss = job.teachers.runs[0].embedder, job.loss or LOSSES[job.recipe.loss]
    spec, state = fit_probe(
        job.dataset, _consult(job, job.teachers, True), reader.spec, job.recipe, loss, job.info["seed"]
    )
    if job.callback:
        for row in state.history:
            job.callback(row)

    def write(folder: Path) -> NetworkSpec:
        try:
            (folder / "model.onnx").hardlink_to(reader.onnx_path)  # Perch has 400 MB
        except OSError:
            shutil.copyfile(reader.onnx_path, folder / "model.onnx")
        return spec

    _store(job, state, {}, write)


def _train_network(job: Job, world: World) -> None:
    recipe, dataset, deadline = job.recipe, job.dataset, job.deadline
    if world.broadcast((job.folder / CHECKPOINT).exists()) != (job.folder / CHECKPOINT).exists():
        raise KitError(f"To resume, every machine must see {job.folder}. Put it on a shared disk, or copy it.")
    if job.teachers:
        began = time.monotonic()
        dataset = dataclasses.replace(dataset, teacher=_consult(job, job.teachers))
        deadline += time.monotonic() - began
    deadline = min(deadline, time.monotonic() + 60 * workspace.minutes_left())
    paths = [clip.path for clip in dataset.training_clips + dataset.validation.clips]
    reader = ClipReader(paths, work_of(job.folder))
    loader, model = Loader(dataset, recipe, job.info["seed"], reader), _starting_model(job)
    clip, loss = loader.batch(0).waves[0].numpy(), job.loss or LOSSES[recipe.loss]
    trainer = Trainer(model, loader, loss, job.augmentation, job.folder / CHECKPOINT, world, job.callback)
    # A trial shows now that the model can be exported, and how much time to keep for it.
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as trial:
        export(model, recipe, dataset.classes, Path(trial), clip)
    trainer.fit(deadline - 1.5 * (time.monotonic() - began) - _CLOSING_S)

    def write(folder: Path) -> NetworkSpec:
        save_tensors(
            folder / "model.safetensors", trainer.result.state_dict(), {"kitlib_seen": json.dumps(sorted(dataset.seen))}
        )
        spec = export(trainer.result, recipe, dataset.classes, folder, clip)
        return dataclasses.replace(spec, softmax=loss is softmax)

    if world.rank == 0:
        _store(job, trainer.state, reader.unreadable, write)


def _starting_model(job: Job) -> AnyModel:
    torch.manual_seed(job.info["seed"])
    resuming, classes = (job.folder / CHECKPOINT).exists(), job.dataset.classes
    model = build_model(job.recipe, len(classes), False if resuming or job.weights else None, job.predictor)
    if isinstance(model, Model) and model.steady:
        model.steady.classes.copy_(torch.tensor(job.dataset.may_be_steady))
    if job.weights and not resuming:
        load_weights(model, job.weights, classes)
    return model


def _store(job: Job, state: TrainingState, unreadable: dict[str, str], write: Callable[[Path], NetworkSpec]) -> None:
    with atomic_folder(job.folder, "run") as scratch:
        results = {
            "network": write(scratch).to_json(),
            "state": "finished" if state.done >= 1 else "stopped",
            "steps": state.step,
            "train_seconds": state.seconds,
            "examples_per_second": state.step * job.recipe.batch_size / state.seconds,
            "waiting_share": state.waited / state.seconds,
            "unreadable": Run.open(job.folder).info.get("unreadable", {})
            | {"/".join(Path(path).parts[-2:]): cause for path, cause in unreadable.items()},
            "history": state.history,
        }
        write_document(scratch / "seen.json", {"recordings": sorted(job.dataset.seen)})
        write_manifest(scratch, "run", job.info | results)
    if state.done >= 1:
        (job.folder / CHECKPOINT).unlink(missing_ok=True)
