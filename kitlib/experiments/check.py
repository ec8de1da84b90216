"""A trial of this machine: each device trains, resumes, exports and scores a little, and shows its pace."""

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from joblib.externals.loky import ProcessPoolExecutor

from kitlib.base.errors import KitError
from kitlib.base.parallel import usable_cores
from kitlib.competition.demo import make_demo
from kitlib.competition.folds import seeded_sample
from kitlib.competition.reader import Competition, read_competition
from kitlib.experiments.examples import build_dataset
from kitlib.experiments.launch import default_processes, run_distributed
from kitlib.experiments.train import train
from kitlib.files import audio
from kitlib.inference.chunks import compute_timelines
from kitlib.inference.run import Run
from kitlib.models.build import build_model
from kitlib.recipes import Recipe, get_recipe
from kitlib.scoring.gpu import fastest_networks
from kitlib.training.augment import Batch
from kitlib.training.clips import ClipReader
from kitlib.training.clock import Clock
from kitlib.training.dataset import Dataset
from kitlib.training.loader import Loader
from kitlib.training.loop import Callback, Trainer
from kitlib.training.losses import LOSSES
from kitlib.training.world import World

# So few that what a run does only once is soon done.
_RECORDINGS = 64
_BACKGROUNDS = 16
_MOST_WAITING = 0.1  # of a GPU's time, before more echoing is advised
_CPU_BATCH_S = 80  # of audio. A GPU's batch would take a CPU a minute, and most of its memory


def check(competition: Competition | None = None, recipe: str | Recipe = "gpu", seconds: float = 10) -> pd.DataFrame:
    """Try a recipe on the CPU, and on all GPUs together. Nothing is downloaded or kept, and a step that fails raises.

    It reads a few recordings of the `competition` from disk, or synthetic ones, and times `seconds` of training.

    Returns
    -------
    A column per device: the pace of training, the `echo` that would keep it fed, the hours that the recipe would take,
    and the pace of scoring.
    """
    recipe = get_recipe(recipe) if isinstance(recipe, str) else recipe
    if recipe.predictor == "probe":
        raise KitError("A probe trains no network, so there is nothing to check. Choose another recipe.")
    with tempfile.TemporaryDirectory() as scratch:
        competition = competition or read_competition(make_demo(Path(scratch, "demo")))
        recordings = seeded_sample(competition.recordings, _RECORDINGS).reset_index(drop=True)
        trial = functools.partial(_try_device, dataclasses.replace(competition, recordings=recordings), recipe, seconds)
        with ProcessPoolExecutor(1, env={"CUDA_VISIBLE_DEVICES": ""}) as without_gpus:
            found = {f"CPU, {usable_cores()} cores": without_gpus.submit(trial, Path(scratch, "cpu")).result()}
        if torch.cuda.is_available():
            gpus = f"{default_processes(recipe.batch_size)} x {torch.cuda.get_device_name()}"
            found[gpus] = trial(Path(scratch, "gpu"))
    return pd.DataFrame(found)


def _try_device(competition: Competition, recipe: Recipe, seconds: float, folder: Path) -> dict[str, str]:
    most = math.inf if torch.cuda.is_available() else max(2, _CPU_BATCH_S // recipe.excerpt_s)
    small = dataclasses.replace(
        recipe, batch_size=int(min(recipe.batch_size, most)), backgrounds=min(recipe.backgrounds, _BACKGROUNDS),
        pretrained=False, steps=2, epochs=0, finish_in_time=False, validation_clips=2, n_folds=2,
        pseudo_share=0, presence_guided=False, site_noise=0, classes=(), taxa=(),
        place=(), radius_km=0, distance_power=0,
    )  # fmt: skip
    steps = [train(competition, small, folder, max_minutes=minutes).info["steps"] for minutes in (1e-6, None)]
    if steps != [1, 2]:
        raise KitError(f"A run should have stopped after one step and resumed for another, but got to {steps}.")
    endless = dataclasses.replace(small, steps=1_000_000, validate_every=1_000_000)
    dataset = build_dataset(competition, endless, "all")
    timed = functools.partial(_time_training, dataset, endless, seconds, folder / "none")
    rate, waiting = run_distributed(timed, default_processes(small.batch_size))
    steps_an_hour = 3600 * rate / recipe.batch_size
    return {
        "trains, resumes and exports": "yes",
        "examples a second": f"{rate:,.1f}",
        "waiting for data": f"{waiting:.0%}",
        "echo that would feed it": str(advised_echo(recipe.echo, waiting)),
        "steps an hour": f"{steps_an_hour:,.0f}",
        **({f"hours for {recipe.steps:,} steps": f"{recipe.steps / steps_an_hour:,.1f}"} if recipe.steps else {}),
        **_scoring(Run.open(folder)),
    }


def advised_echo(echo: int, waiting: float) -> int:
    """The least `echo` at which the readers keep up, given the share of the time spent `waiting` for them now."""
    return max(echo, math.ceil(echo * (1 - _MOST_WAITING) / (1 - waiting)))


def _time_training(
    dataset: Dataset, recipe: Recipe, seconds: float, checkpoint: Path, world: World, callback: Callback | None
) -> tuple[float, float]:
    loader = Loader(dataset, recipe, 0, ClipReader([]))  # which keeps no recording in memory
    if recipe.salient:
        for clip in dataset.pools[0].clips:
            loader.reader.salience(clip.path)
    model = build_model(recipe, len(dataset.classes))
    trainer = Trainer(model, loader, LOSSES[recipe.loss], None, checkpoint, world, callback)
    with contextlib.closing(trainer.batches()) as batches:
        return pace(trainer, batches, seconds)


def pace(trainer: Trainer, batches: Iterator[Batch], seconds: float) -> tuple[float, float]:
    """Examples a second and the share spent waiting, once the device is tuned and the readers have no head start."""
    state = trainer.state
    clock = Clock()
    for _ in range(5 if trainer.world.device.type == "cuda" else 1):
        trainer.timed_steps(batches, clock)
    first_step = state.step
    state.seconds = state.waited = 0.0
    while trainer.world.broadcast(state.seconds < seconds):
        trainer.timed_steps(batches, clock)
    return (state.step - first_step) * trainer.recipe.batch_size / state.seconds, state.waited / state.seconds


def _scoring(run: Run) -> dict[str, str]:
    minute = audio.trial_noise(60 * audio.RATE)
    network = fastest_networks(usable_cores())(run.onnx_path, run.spec)
    on_cpu = compute_timelines([run.network(usable_cores())], [minute])[0]
    compute_timelines([network], [minute])  # the first pass is a slow one
    timeline = compute_timelines([network], [minute])[0]
    return {
        "scores in": "PyTorch" if network.batched else "ONNX Runtime",
        "network seconds per audio minute": f"{timeline.cost_s:.3f}",
        "largest logit difference from the CPU": f"{np.abs(timeline.logits - on_cpu.logits).max():.1g}",
    }
