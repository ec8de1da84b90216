"""Held-out files with made-up timelines, for the search."""

from types import SimpleNamespace

import numpy as np
import pandas as pd

from kitlib.competition.editions import EDITIONS
from kitlib.ensemble.oof import OutOfFold
from kitlib.inference.blend import Member
from kitlib.inference.timeline import Timeline


def simulated(members, files=40, n_classes=6, year=2026, seed=0):
    """`members` are (name, CPU seconds, signal): each adds its own unit noise to `signal` times the truth."""
    rng, classes = np.random.default_rng(seed), [f"c{number}" for number in range(n_classes)]
    truth = rng.random((files, 12, n_classes)) < min(0.2, 3 / n_classes)
    times, ones = np.arange(1.25, 60, 2.5), np.ones((24, 1), "f4")
    timelines = {}
    for name, seconds, signal in members:
        logits = (signal * (truth - 0.5) + rng.normal(size=truth.shape)).astype("f4").repeat(2, axis=1)
        lines = [[Timeline(times, file, ones, file, np.ones(1, "f4"), classes=classes)] for file in logits]
        timelines[Member(name, {name: name}, seconds, classes=list(classes))] = lines
    paths, sites = [f"f{number}" for number in range(files)], [f"S{number % 4}" for number in range(files)]
    starts, labels = (
        np.tile(np.arange(0.0, 60, 5), files),
        [tuple(np.array(classes)[row]) for row in truth.reshape(-1, n_classes)],
    )
    return OutOfFold(
        SimpleNamespace(
            edition=EDITIONS[year],
            classes=classes,
            scored_classes=classes,
            synthetic=True,
            takes_submissions=True,
            names={},
        ),
        "soundscapes",
        EDITIONS[year].metric,
        pd.DataFrame({"path": paths, "site": sites, "group": sites, "count": 12}),
        pd.DataFrame({"path": np.repeat(paths, 12), "start": starts, "end": starts + 5, "labels": labels}),
        timelines,
    )
