"""A blend: members in the order that they are worth keeping, and how to combine the first few of them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kitlib.competition.editions import Edition
from kitlib.errors import KitError
from kitlib.inference.windows import Rule, Scores, Stage, answer
from kitlib.storage import StrPath, read_document, write_document


class Member(NamedTuple):
    """Runs whose logits are averaged as one: a recipe's folds, or its refit."""

    name: str
    runs: dict[str, str]  # the SHA-256 of each run's network, by the run's name
    seconds: float  # of one core, per minute of audio


@dataclass(frozen=True)
class Blend:
    """`stages[k - 1]` blends the first k members: the deadline sheds members from the end."""

    edition: Edition
    classes: list[str]
    scored_classes: list[str]
    members: list[Member]
    stages: list[Stage]
    rule: Rule = Rule()
    site_species: dict[str, list[str]] = field(default_factory=dict)  # at these sites, all others are ruled out
    report: dict[str, Any] = field(default_factory=dict)

    def answer(self, members: Sequence[Scores]) -> np.ndarray:
        """The submission's values, (windows, classes), from the scores of the first members."""
        return answer(members, self.rule, self.stages[len(members) - 1], self.edition.wants_decisions)

    def probabilities(self, members: Sequence[Scores]) -> np.ndarray:
        """(windows, classes) probabilities, never ranks or decisions."""
        return answer(members, self.rule.for_probabilities(), self.stages[len(members) - 1], decide=False)

    def to_json(self) -> dict[str, Any]:
        named = {name: [part._asdict() for part in getattr(self, name)] for name in ("members", "stages")}
        return dataclasses.asdict(self) | named

    @classmethod
    def from_json(cls, stored: dict[str, Any], source: StrPath) -> "Blend":
        try:
            members, stages = [Member(**m) for m in stored["members"]], [Stage(**s) for s in stored["stages"]]
            edition, rule = Edition(**stored["edition"]), Rule(**stored["rule"])
            return dataclasses.replace(cls(**stored), edition=edition, rule=rule, members=members, stages=stages)
        except (KeyError, TypeError) as error:
            raise KitError(f"{source} does not describe a blend: {error!r}") from error

    def save(self, path: StrPath) -> None:
        write_document(path, self.to_json())

    @classmethod
    def load(cls, path: StrPath) -> "Blend":
        if not Path(path).exists():
            raise KitError(f"There is no blend at {path}. Make one with 05_ensemble.")
        return cls.from_json(read_document(path), path)
