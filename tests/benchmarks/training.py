"""What an example costs against a plain read, how that scales, and the `cpu` recipe's step against a plain loop."""

import contextlib
import dataclasses
import itertools
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from timing import medians, synthetic_audio

import kitlib
from kitlib.base.parallel import usable_cores
from kitlib.competition.demo import make_demo
from kitlib.files.audio import RATE
from kitlib.training.clips import ClipReader
from kitlib.training.dataset import build_dataset
from kitlib.training.distributed import World
from kitlib.training.loader import Loader
from kitlib.training.loop import Trainer
from kitlib.training.losses import softmax

STEPS = 8


def feeding(scratch, demo):
    """Batches of `gpu` from one-minute Ogg files on disk, after what a run does only once: salience and backgrounds."""
    paths = [str(synthetic_audio(scratch / f"{seed}.ogg", 1, seed)) for seed in range(8)]
    recipe = kitlib.get_recipe("gpu", backgrounds=16)
    competition = dataclasses.replace(demo, recordings=demo.recordings.assign(path=paths * 10))
    loader = Loader(build_dataset(competition, recipe, "all"), recipe, 0, ClipReader([]))
    count, rng = STEPS * recipe.batch_size, np.random.default_rng(0)
    for step in range(2 * STEPS):
        loader.batch(step)

    def plain_reads():
        for path, start in zip(rng.choice(paths, count), rng.integers(55 * RATE, size=count)):
            soundfile.read(path, 5 * RATE, start, dtype="float32")

    def in_processes():
        with contextlib.closing(loader.batches(0, usable_cores())) as batches:
            for _ in itertools.islice(batches, 5 * STEPS):
                pass

    contestants = {"plain": plain_reads, "kit": lambda: [loader.batch(step).weights for step in range(STEPS)]}
    torch.set_num_threads(1)
    seconds = medians(contestants | {"processes": in_processes})
    torch.set_num_threads(usable_cores())
    one, several = count / seconds["kit"], 5 * count / seconds["processes"]
    print(f"An example costs {seconds['kit'] / seconds['plain']:.2f} plain reads (target about 1): {one:.0f} a second")
    print(f"{usable_cores()} reading processes, with their start: {several:.0f} a second, ratio {several / one:.2f}")
    print(f"Plain reads on one core: {count / seconds['plain']:.0f} a second")


def step(scratch, demo):
    """Both get ready-made batches. The kit also augments them."""
    recipe = kitlib.get_recipe("cpu", pretrained=False)
    dataset = build_dataset(demo, recipe, 0)
    examples = Loader(dataset, recipe, 0, ClipReader(clip.path for clip in dataset.training_clips))
    batches, alone = [examples.batch(number) for number in range(STEPS)], World(0, 1, torch.device("cpu"))
    trainer = Trainer(
        kitlib.build_model(recipe, len(dataset.classes)), examples, softmax, None, scratch / "none", alone
    )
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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        synthetic = kitlib.read_competition(make_demo(Path(folder, "demo")))
        feeding(Path(folder), synthetic)
        step(Path(folder), synthetic)
