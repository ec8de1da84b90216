"""What an example costs against a plain read, how that scales, and the `cpu` recipe's step against a plain loop."""

import contextlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
from timing import from_disk, medians

import kitlib
from kitlib.base.parallel import usable_cores
from kitlib.experiments.examples import build_dataset
from kitlib.files.audio import RATE
from kitlib.training.clips import ClipReader
from kitlib.training.distributed import World
from kitlib.training.loader import Loader
from kitlib.training.loop import Trainer
from kitlib.training.losses import softmax

STEPS = 8


def feeding(scratch):
    loader, rng = from_disk(scratch), np.random.default_rng(0)
    paths, count = [clip.path for clip in loader.dataset.pools[0].clips], STEPS * loader.recipe.batch_size

    def plain_reads():
        for path, start in zip(rng.choice(paths, count), rng.integers(55 * RATE, size=count)):
            soundfile.read(path, 5 * RATE, start, dtype="float32")

    def in_processes():
        with contextlib.closing(loader.batches(0, usable_cores())) as batches:
            next(batches)  # they start, and read what the first echoes need
            began = time.perf_counter()
            for _ in itertools.islice(batches, 20 * STEPS):
                pass
            return time.perf_counter() - began

    def alone():
        for step in range(0, STEPS, loader.recipe.echo):  # the steps between use these again
            loader.batch(step)

    torch.set_num_threads(1)
    seconds = medians({"plain": plain_reads, "kit": alone})
    seconds["processes"] = statistics.median(in_processes() for _ in range(3))
    torch.set_num_threads(usable_cores())
    one, several = count / seconds["kit"], 20 * count / seconds["processes"]
    print(f"An example costs {seconds['kit'] / seconds['plain']:.2f} plain reads (target about 1): {one:.0f} a second")
    print(f"Without its echo it would cost {loader.recipe.echo * seconds['kit'] / seconds['plain']:.2f}")
    print(f"{usable_cores()} reading processes: {several:.0f} a second, ratio {several / one:.2f}")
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
        feeding(Path(folder))
        step(Path(folder), kitlib.read_competition(Path(folder, "demo")))
