"""The settings of the three iterates. The defaults are the model card's, but for the cap."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from xgboost import XGBClassifier

from kitlib.errors import KitError, check_choice
from kitlib.presence.features import Features

LEARNERS = {
    "random_forest": RandomForestClassifier,
    "gradient_boosting": GradientBoostingClassifier,
    "xgboost": partial(XGBClassifier, n_jobs=1),  # fits run side by side, a core each
}
_RANGES = {"thresholds": (0, 1), "short_s": (0, 600), "copies": (0, 100), "seed": (0, 2**31)}


@dataclass(frozen=True)
class Settings:
    """Lists of three are for the first, second and third iterate; lists of two for the second and third."""

    grid_trees: Sequence[int] = (10, 20, 50)
    grid_depths: Sequence[int] = (5, 10, 20)
    first_learners: Sequence[str] = tuple(LEARNERS)
    second_learners: Sequence[str] = ("xgboost",)
    trees: Sequence[int] = (20, 50, 50)
    depths: Sequence[int] = (5, 10, 5)
    repeats: Sequence[int] = (5, 10, 10)  # of the 75/25 split
    thresholds: Sequence[float] = (0.75, 0.90)  # a bird recording's clips are kept above this probability,
    short_s: Sequence[float] = (15.0, 0.0)  # or if the recording is at most this long
    copies: int = 5
    max_clips: int = 20_000  # of the labelled sets, and again of the competitions, before copies are made
    seed: int = 0
    rate: int = Features.rate
    percentiles: Sequence[float] = tuple(map(float, Features.percentiles))

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value, default = field.name, getattr(self, field.name), field.default
            values, defaults = (value, default) if isinstance(default, tuple) else ([value], [default])
            any_length = name.startswith("grid") or name.endswith("learners")
            if not isinstance(values, list | tuple) or not values or not (any_length or len(values) == len(defaults)):
                raise KitError(f"The setting {name} must be a list like {list(defaults)}, not {value!r}.")
            low, high = _RANGES.get(name, (1, 10**9))
            for item in values:
                if name.endswith("learners"):
                    check_choice("learner", item, LEARNERS)
                elif type(item) not in (int, type(defaults[0])) or not low <= item <= high:
                    raise KitError(f"The setting {name} takes values like {default}, from {low} to {high}: {value!r}.")

    @classmethod
    def with_overrides(cls, overrides: dict[str, Any]) -> "Settings":
        for name in overrides:
            check_choice("presence setting", name, [field.name for field in dataclasses.fields(cls)])
        return cls(**overrides)

    @property
    def features(self) -> Features:
        return Features(self.rate, tuple(self.percentiles))
