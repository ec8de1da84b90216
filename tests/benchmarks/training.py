"""The loader against decoding whole files, and the `cpu` recipe's step against a plain loop."""

import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from timing import medians, synthetic_audio

import kitlib
from kitlib.competition.demo import make_demo
from kitlib.files.audio import RATE, read_excerpt
from kitlib.training.clips import ClipReader
from kitlib.training.dataset import build_dataset
from kitlib.training.distributed import World
from kitlib.training.loader import Loader
from kitlib.training.loop import Trainer
from kitlib.training.losses import softmax

STEPS = 8


def loader(scratch):
    path, starts = synthetic_audio(scratch / "minute.ogg", 1), np.random.default_rng(0).uniform(0, 55, 60)
    seconds = medians(
        {
            "whole": lambda: [
                soundfile.read(path, dtype="float32")[0][int(s * RATE) :][: 5 * RATE].sum() for s in starts
            ],
            "kit": lambda: [read_excerpt(path, start, 5).sum() for start in starts],
        }
    )
    rate, ratio = len(starts) / seconds["kit"], seconds["whole"] / seconds["kit"]
    print(f"Loader, one core: {rate:.0f} excerpts a second (target 150), {ratio:.1f} times whole files (target 5)")


def step(scratch):
    """Both get ready-made batches. The kit also augments them."""
    recipe = kitlib.get_recipe("cpu", pretrained=False)
    dataset = build_dataset(kitlib.read_competition(make_demo(scratch / "demo")), recipe, 0)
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
        loader(Path(folder))
        step(Path(folder))
