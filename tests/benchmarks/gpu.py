"""`gpu` on a GPU that four cores feed from Ogg files, as on Kaggle, beside a plain DataLoader loop.

    python tests/benchmarks/gpu.py [CHANGES ...]

Each of CHANGES is YAML, such as "{echo: 1}", and is timed too.
"""

import contextlib
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
import yaml
from timing import from_disk
from torch.utils.data import DataLoader

import kitlib
from kitlib.files.audio import RATE
from kitlib.training.clock import Clock
from kitlib.training.distributed import World
from kitlib.training.loop import Trainer
from kitlib.training.losses import softmax

CORES, WARM_UP, STEPS = 4, 60, 200


def kit(loader, scratch, ready_made=False):
    model = kitlib.build_model(loader.recipe, len(loader.dataset.classes))
    trainer = Trainer(model, loader, softmax, None, scratch / "none", World(0, 1, torch.device("cuda", 0)))
    state, clock = trainer.state, Clock()
    with contextlib.closing(trainer.batches()) as batches:
        if ready_made:
            batches = itertools.cycle(itertools.islice(batches, 8))
        for steps in (WARM_UP, STEPS):
            first, state.seconds, state.waited = state.step, 0, 0
            while state.step < first + steps:
                trainer.timed_steps(batches, clock)
    rate = (state.step - first) * loader.recipe.batch_size / state.seconds
    return f"{rate:,.0f} examples a second, waiting {state.waited / state.seconds:.0%}"


class RandomCrops:
    def __init__(self, pool):
        self.pool = pool

    def __getitem__(self, number):
        row, start = np.random.default_rng(number).integers([len(self.pool.clips), 55 * RATE])
        return soundfile.read(self.pool.clips[row].path, 5 * RATE, start, dtype="float32")[0], self.pool.targets[row]


def plain(loader):
    """The same model in mixed precision, with no noise, mixup, clipping or weight average."""
    size, model = loader.recipe.batch_size, kitlib.build_model(loader.recipe, len(loader.dataset.classes)).cuda()
    optimizer, scaler, waited = torch.optim.AdamW(model.parameters()), torch.GradScaler(), 0
    crops = RandomCrops(loader.dataset.pools[0])
    batches = iter(DataLoader(crops, size, sampler=itertools.count(), num_workers=CORES, pin_memory=True))
    for step in range(WARM_UP + STEPS):
        if step == WARM_UP:
            began, waited = time.monotonic(), 0
        asked = time.monotonic()
        waves, targets = next(batches)
        waited += time.monotonic() - asked
        with torch.autocast("cuda"):
            loss = softmax(model(waves.cuda(non_blocking=True)), targets.cuda(non_blocking=True)).mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        loss.item()
    seconds = time.monotonic() - began
    return f"{STEPS * size / seconds:,.0f} examples a second, waiting {waited / seconds:.0%}"


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("There is no GPU to time.")
        sys.exit()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        loader = from_disk(Path(folder))
        print("The kit:", kit(loader, Path(folder)), "(target: under 10%)", flush=True)
        print("A plain DataLoader loop:", plain(loader), flush=True)
        print("The kit on ready-made batches:", kit(loader, Path(folder), ready_made=True), flush=True)
        recipe = loader.recipe
        for changes in sys.argv[1:]:
            loader.recipe = recipe.replace(**yaml.safe_load(changes))
            print(f"The kit with {changes}:", kit(loader, Path(folder)), flush=True)
