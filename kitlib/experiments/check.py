"""A trial of this machine: each device trains, resumes, exports and scores a little, and shows its pace."""

import contextlib
import dataclasses
import functools
import math
import tempfile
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
from kitlib.experiments.train import train
from kitlib.files import audio
from kitlib.inference.chunks import compute_timelines
from kitlib.inference.run import Run
from kitlib.models.build import build_model
from kitlib.recipes import Recipe, get_recipe
from kitlib.scoring.gpu import fastest_networks
from kitlib.training.clips import ClipReader
from kitlib.training.clock import Clock
from kitlib.training.dataset import Dataset
from kitlib.training.distributed import World, default_processes, run_distributed
from kitlib.training.loader import Loader
from kitlib.training.loop import Trainer
from kitlib.training.losses import LOSSES

_RECORDINGS, _BACKGROUNDS = 64, 16  # so few that what a run does only once is soon done
_CPU_BATCH_S = 80  # of audio. A GPU's batch would take a CPU a minute, and most of its memory


def check(competition: Competition | None = None, recipe: str | Recipe = "gpu", seconds: float = 10) -> pd.DataFrame:
    """Try a recipe on the CPU, and on all GPUs together. Nothing is downloaded or kept, and a step that fails raises.

    It reads a few recordings of the `competition` from disk, or synthetic ones, and times `seconds` of training.

    Returns
    -------
    A column per device: the pace of training, the hours that the recipe would take, and the pace of scoring.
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
            found[f"{default_processes(recipe.batch_size)} x {torch.cuda.get_device_name()}"] = trial(
                Path(scratch, "gpu")
            )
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
    timed = functools.partial(_pace, build_dataset(competition, endless, "all"), endless, seconds, folder / "none")
    rate, waiting = run_distributed(timed, default_processes(small.batch_size))
    steps_an_hour = 3600 * rate / recipe.batch_size
    return {
        "trains, resumes and exports": "yes",
        "examples a second": f"{rate:,.1f}",
        "waiting for data": f"{waiting:.0%}",
        "steps an hour": f"{steps_an_hour:,.0f}",
        **({f"hours for {recipe.steps:,} steps": f"{recipe.steps / steps_an_hour:,.1f}"} if recipe.steps else {}),
        **_scoring(Run.open(folder)),
    }


def _pace(dataset: Dataset, recipe: Recipe, seconds: float, checkpoint: Path, world: World) -> tuple[float, float]:
    """Examples a second and the share spent waiting, once the device is tuned and the readers have no head start."""
    loader = Loader(dataset, recipe, 0, ClipReader([]))  # which keeps no recording in memory
    for clip in dataset.pools[0].clips * recipe.salient:
        loader.reader.salience(clip.path)
    trainer = Trainer(build_model(recipe, len(dataset.classes)), loader, LOSSES[recipe.loss], None, checkpoint, world)
    state, clock = trainer.state, Clock()
    with contextlib.closing(trainer.batches()) as batches:
        for _ in range(5 if world.device.type == "cuda" else 1):
            trainer.timed_steps(batches, clock)
        first_step, state.seconds, state.waited = state.step, 0.0, 0.0
        while world.broadcast(state.seconds < seconds):
            trainer.timed_steps(batches, clock)
    return (state.step - first_step) * recipe.batch_size / state.seconds, state.waited / state.seconds


def _scoring(run: Run) -> dict[str, str]:
    minute = audio.trial_noise(60 * audio.RATE)
    network = fastest_networks(usable_cores())(run.onnx_path, run.spec)
    on_cpu, _, own = (compute_timelines([one], [minute])[0] for one in (run.network(usable_cores()), network, network))
    return {
        "scores in": "PyTorch" if network.batched else "ONNX Runtime",
        "network seconds per audio minute": f"{own.cost_s:.3f}",
        "largest logit difference from the CPU": f"{np.abs(own.logits - on_cpu.logits).max():.1g}",
    }
