"""`gpu` on a GPU that four cores feed from Ogg files, as on Kaggle, beside a plain DataLoader loop.

    python tests/benchmarks/gpu.py [CHANGES ...]

Each of CHANGES is YAML, such as "{echo: 4}", and is timed too. The ratios count each excerpt that is read once.
"""

import contextlib
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import yaml
from timing import RandomCrops, from_disk
from torch.utils.data import DataLoader

import kitlib
from kitlib.experiments.check import pace
from kitlib.training.loop import Trainer
from kitlib.training.losses import softmax
from kitlib.training.world import World

CORES = 4
WARM_UP = 60
STEPS = 200
SECONDS = 15


def kit(loader, scratch, ready_made=False):
    """Examples a second, echoes included, and the share of the time spent waiting."""
    model = kitlib.build_model(loader.recipe, len(loader.dataset.classes))
    trainer = Trainer(model, loader, softmax, None, scratch / "none", World(0, 1, torch.device("cuda", 0)))
    with contextlib.closing(trainer.batches()) as batches:
        return pace(trainer, itertools.cycle(itertools.islice(batches, 8)) if ready_made else batches, SECONDS)


def plain(loader):
    """The same model in mixed precision, with no noise, mixup, clipping or weight average."""
    size = loader.recipe.batch_size
    model = kitlib.build_model(loader.recipe, len(loader.dataset.classes)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.GradScaler()
    waited = 0
    crops = RandomCrops(loader.dataset.pools[0])
    batches = iter(DataLoader(crops, size, sampler=itertools.count(), num_workers=CORES, pin_memory=True))
    for step in range(WARM_UP + STEPS):
        if step == WARM_UP:
            began = time.monotonic()
            waited = 0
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
    return STEPS * size / seconds, waited / seconds


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("There is no GPU to time.")
        sys.exit()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        loader = from_disk(Path(folder))
        plain_rate, waiting = plain(loader)
        print(f"A plain DataLoader loop: {plain_rate:,.0f} excerpts a second, waiting {waiting:.0%}", flush=True)
        print(f"The kit on ready-made batches: {kit(loader, Path(folder), True)[0]:,.0f} examples a second", flush=True)
        recipe = loader.recipe
        for changes in ["{}", "{echo: 1}", *sys.argv[1:]]:
            loader.recipe = recipe.replace(**yaml.safe_load(changes))
            rate, waiting = kit(loader, Path(folder))
            distinct = rate / loader.recipe.echo
            print(f"The kit with {changes}: {rate:,.0f} examples a second, waiting {waiting:.0%} (target: under 10%)")
            print(f"  {distinct:,.0f} distinct excerpts, ratio {distinct / plain_rate:.2f} (target 2)", flush=True)
