"""The quickstart's plan: which members its time buys, and how that time is shared out."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from kitlib import workspace
from kitlib.competition.folds import Fold
from kitlib.competition.reader import Competition
from kitlib.experiments.train import train
from kitlib.files.storage import StrPath
from kitlib.inference.run import Run
from kitlib.recipes import get_recipe

_HELD_OUT_SHARE = 0.4  # of a member's time. Its refit has the rest
_MOST_GAINED_S = 15  # of what earlier runs left unused
_MOST_MADE_UP = 0.25  # of a run's time, where all before it took too long


def default_choices(synthetic: bool, has_gpu: bool) -> tuple[str, float]:
    """The recipe and the minutes, where the user names none."""
    if synthetic:
        return "demo", 3
    return ("gpu", 60) if has_gpu else ("cpu", 10)


def affordable_variations(variations: Mapping[str, dict], minutes: float, recordings: int) -> dict[str, dict]:
    """The first, and as many more as leave each 15 minutes, and a minute per 50 recordings."""
    count = int(minutes / max(15, recordings / 50))
    return dict(list(variations.items())[: max(1, count)]) or {"plain": {}}


class Quickstart:
    """Trains a member for each of the `variations` of a recipe that `max_minutes` can afford.

    The minutes count from `started` (by `time.monotonic`) or from now. A few are kept for the search and the dry run.
    """

    def __init__(
        self,
        competition: Competition,
        work: Path,
        *,
        recipe: str = "",
        overrides: Mapping[str, Any] | None = None,
        variations: Mapping[str, dict] | None = None,
        max_minutes: float | None = None,
        started: float | None = None,
        group_by: str = "",
        noise_dir: StrPath | None = None,
    ) -> None:
        self.competition = competition
        self.work = work
        self.group_by = group_by
        self.noise_dir = noise_dir
        self.started = started or time.monotonic()
        usual_recipe, usual_minutes = default_choices(competition.synthetic, torch.cuda.is_available())
        self.minutes = min(max_minutes or usual_minutes, workspace.minutes_left())
        base = get_recipe(recipe or usual_recipe, **overrides or {})
        self.refits = base.schedule == "cosine"  # a run to a plateau gets all the time
        base = base.replace(finish_in_time=self.refits and base.steps > 0)
        chosen = affordable_variations(variations or {}, self.minutes, len(competition.recordings))
        self.members = {name: base.replace(**changes) for name, changes in chosen.items()}
        self.member_minutes = round(max(0.8, (0.97 * self.minutes - 0.3) / len(chosen)), 1)
        self._given: dict[Path, float] = {}  # minutes by run, so that training again counts none twice

    def __str__(self) -> str:
        device = "the GPU" if torch.cuda.is_available() else "the CPU"
        members = [f"{name}: {self.member_minutes:g} min. {recipe}" for name, recipe in self.members.items()]
        return "\n- ".join([f"Up to {self.minutes:g} minutes in all, on {device}.", *members])

    def train(self) -> list[Run]:
        """A run per member that holds out fold 0, so that it can be scored."""
        share = _HELD_OUT_SHARE if self.refits else 1
        return [self._run(name, 0, share, seed) for seed, name in enumerate(self.members)]

    def refit(self, runs: Sequence[Run]) -> list[Run]:
        """Go on from each finished run of `train`, with all the data."""
        return [
            self._run(name, "all", 1 - _HELD_OUT_SHARE, 100 + seed, run.folder)
            for seed, (name, run) in enumerate(zip(self.members, runs))
            if self.refits and run.info["state"] == "finished"
        ]

    def _run(self, name: str, fold: Fold, share: float, seed: int, weights: Path | None = None) -> Run:
        member = f"quickstart-{name}-{self.member_minutes:g}min" + (f"-by-{self.group_by}" if self.group_by else "")
        minutes = share * self.member_minutes
        print(f"Training the model {name!r} on {'all the data' if fold == 'all' else 'all but one fold'}.")
        behind_s = time.monotonic() - self.started - 60 * sum(self._given.values())
        made_up_s = min(max(behind_s, -_MOST_GAINED_S), _MOST_MADE_UP * 60 * minutes)
        run = train(
            self.competition,
            self.members[name],
            self.work / "runs" / f"{member}-{fold}",
            fold=fold,
            group_by=self.group_by,
            seed=seed,
            member=member,
            noise_dir=self.noise_dir,
            max_minutes=minutes,
            started=time.monotonic() - made_up_s,
            weights=weights,
        )
        self._given[run.folder] = minutes
        print(run)
        return run
