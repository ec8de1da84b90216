"""A distinct excerpt's cost and `cpu`'s step, each against a plain loop's, and what a second core adds."""

import contextlib
import functools
import itertools
import os
import tempfile
import time
from pathlib import Path

import psutil
import torch
from joblib.externals.loky import ProcessPoolExecutor
from timing import RandomCrops, from_disk, medians
from torch.utils.data import DataLoader

import kitlib
from kitlib.experiments.check import pace
from kitlib.experiments.examples import build_dataset
from kitlib.experiments.launch import run_distributed
from kitlib.training.clips import ClipReader
from kitlib.training.loader import Loader
from kitlib.training.loop import Trainer
from kitlib.training.losses import softmax
from kitlib.training.world import World

STEPS = 8
SECONDS = 8


def cpu_seconds():
    """Of this process and its readers."""
    this = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in [this, *this.children()])


def cost(batches):
    """CPU milliseconds an excerpt. The readers are as far ahead at the end as at the start."""

    def take(count):
        # Copying stands for pinning, and touches the shared memory as that does.
        excerpts = 0
        for batch in itertools.islice(batches, count):
            waves, *_ = [part.clone() for part in batch]
            excerpts += len(waves)
        used = 0
        while cpu_seconds() > used + 0.015:  # until the readers rest
            used = cpu_seconds()
            time.sleep(1)
        return excerpts

    take(2)
    began = cpu_seconds()
    excerpts = take(2 * STEPS)
    return 1000 * (cpu_seconds() - began) / excerpts


def feeding(scratch):
    """Two reading processes each, and no echo."""
    loader = from_disk(scratch)
    recipe = loader.recipe = loader.recipe.replace(echo=1)
    pool = loader.dataset.pools[0]
    held = Loader(loader.dataset, recipe, 0, ClipReader(clip.path for clip in loader.dataset.training_clips))
    for number in range(STEPS):
        held.batch(number)  # which finds the salience and makes the backgrounds
    plain = cost(iter(DataLoader(RandomCrops(pool), recipe.batch_size, sampler=itertools.count(), num_workers=2)))
    print(f"A plain DataLoader: {plain:.1f} CPU ms an excerpt")
    for source, contestant in {"Ogg files": loader, "a set that is held in memory": held}.items():
        with contextlib.closing(contestant.batches(0, 2)) as batches:
            kit = cost(batches)
        print(f"The kit, from {source}: {kit:.1f} ms with its noise, ratio {plain / kit:.2f} (target 2)")


def step(scratch, demo):
    """Both get ready-made batches. The kit also augments them."""
    recipe = kitlib.get_recipe("cpu", pretrained=False)
    dataset = build_dataset(demo, recipe, 0)
    examples = Loader(dataset, recipe, 0, ClipReader(clip.path for clip in dataset.training_clips))
    batches = [examples.batch(number) for number in range(STEPS)]
    model = kitlib.build_model(recipe, len(dataset.classes))
    trainer = Trainer(model, examples, softmax, None, scratch / "none", World(0, 1, torch.device("cpu")))
    plain = kitlib.build_model(recipe, len(dataset.classes)).to(memory_format=torch.contiguous_format)
    optimizer = torch.optim.AdamW(plain.parameters())

    def plain_loop():
        for batch in batches:
            optimizer.zero_grad()
            softmax(plain(batch.waves), batch.targets).mean().backward()
            optimizer.step()

    seconds = medians({"plain": plain_loop, "kit": lambda: [trainer.step(batch) for batch in batches]}, 9)
    times = f"{seconds['plain'] / STEPS:.3f} s in a plain loop against {seconds['kit'] / STEPS:.3f} s"
    print(f"Step: {times}, ratio {seconds['plain'] / seconds['kit']:.2f} (target 1.3)")


def steps_a_second(dataset, recipe, checkpoint, world, callback):
    """The whole loop with its reader, once the audio is in memory and the salience and backgrounds are known."""
    loader = Loader(dataset, recipe, 0, ClipReader(clip.path for clip in dataset.training_clips))
    for number in range(40):
        loader.batch(number)
    trainer = Trainer(kitlib.build_model(recipe, len(dataset.classes)), loader, softmax, None, checkpoint, world)
    with contextlib.closing(trainer.batches()) as batches:
        return pace(trainer, batches, SECONDS)[0] / recipe.batch_size


def on_cores(cores, processes, work):
    os.sched_setaffinity(0, cores)
    return run_distributed(work, processes)


def second_core(scratch, demo):
    """Wall time, each in a new process. Two runs that share nothing show the most that two cores can give."""
    recipe = kitlib.get_recipe("cpu", pretrained=False, backgrounds=16, steps=10**6, validate_every=10**6)
    work = functools.partial(steps_a_second, build_dataset(demo, recipe, 0), recipe, scratch / "none")
    first, second = sorted(os.sched_getaffinity(0))[:2]
    contestants = {
        "One core": [([first], 1)],
        "Two cores, as threads (the default)": [([first, second], 1)],
        "Two cores, a process each": [([first, second], 2)],
        "Two separate runs, a core each": [([first], 1), ([second], 1)],
    }
    rates = {}
    for name, runs in contestants.items():
        environment = {"OMP_NUM_THREADS": str(len(runs[0][0])), "CUDA_VISIBLE_DEVICES": ""}
        with ProcessPoolExecutor(len(runs), env=environment) as pool:
            futures = [pool.submit(on_cores, *run, work) for run in runs]
            rates[name] = sum(future.result() for future in futures)
        print(f"{name}: {rates[name]:.2f} steps a second, ratio {rates[name] / rates['One core']:.2f} (target 1.8)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        feeding(Path(folder))
        demo = kitlib.read_competition(Path(folder, "demo"))
        step(Path(folder), demo)
        second_core(Path(folder), demo)
