"""A blend: members in the order that they are worth keeping, and how to combine the first few of them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from kitlib.base.errors import KitError
from kitlib.base.settings import Amount, Positive, checked
from kitlib.competition.editions import Edition
from kitlib.competition.names import below_soundscapes, parse_soundscape_name
from kitlib.competition.reader import Competition
from kitlib.files.storage import StrPath, read_document, write_document
from kitlib.inference.postprocessing import (
    ABSENT,
    FOR_RANKING,
    RULED_OUT,
    PostProcessing,
    Scores,
    Stage,
    answer,
    average,
    member_scores,
    probabilities,
)
from kitlib.inference.priors import Priors
from kitlib.inference.timeline import Timeline, count_windows


@dataclass(frozen=True)
class Member:
    """Runs whose logits are averaged as one: a recipe's folds, or its refit.

    Attributes
    ----------
    runs : those that are shipped, each by name with the digest of its network.
    seconds : one core's time for a minute of audio.
    scored_by : the runs whose out-of-fold predictions stand for it, in the same form.
    spread : what its weight is divided by, so that members with unlike logits count alike. See `logit_spreads`.
    passes : `seconds` by ONNX file. Members that share one, such as a model and its probes, pay for it once.
    classes : those that its runs know.
    """

    name: str
    runs: dict[str, str] = field(hash=False)
    seconds: float = 0.0
    scored_by: dict[str, str] = field(default_factory=dict, compare=False)
    spread: float = field(default=1.0, compare=False)
    passes: dict[str, float] = field(default_factory=dict, hash=False)
    classes: list[str] = field(default_factory=list, compare=False)


@dataclass(frozen=True)
class Blend:
    """`stages[k - 1]` blends the first k members: the deadline drops members from the end."""

    edition: Edition
    classes: list[str]
    scored_classes: list[str]
    members: list[Member]
    stages: list[Stage]
    rule: PostProcessing = PostProcessing()
    site_species: dict[str, list[str]] = field(default_factory=dict)  # at these sites, all others are ruled out
    report: dict[str, Any] = field(default_factory=dict)
    names: dict[str, list[str]] = field(default_factory=dict)  # by class: the common and the scientific one
    call_rates: list[dict[str, Any]] = field(default_factory=list)  # for the site and hour priors
    calibration: list[float] | None = None  # a scale and an offset for `probabilities`; None: as the rule has them
    postprocess: str = ""  # the source of the user's own last step; in a bundle, only its digest
    candidates: list[Member] = field(default_factory=list)  # what the search chose from; none with weights by hand

    @classmethod
    def of(
        cls, competition: Competition, members: Sequence[Member], rule: PostProcessing, stage: Stage | None = None
    ) -> "Blend":
        """Each of its stages is cut from `stage`, which by default has equal weights and the paper's thresholds."""
        stage = stage or Stage([1.0] * len(members))
        stages = [stage._replace(weights=stage.weights[: count + 1]) for count in range(len(members))]
        return cls(
            edition=competition.edition,
            classes=competition.classes,
            scored_classes=competition.scored_classes,
            members=list(members),
            stages=stages,
            rule=rule,
            names=competition.names,
            calibration=[1.0, 0.0],
        )

    def check(self, source: StrPath) -> None:
        """Raise unless there are weights for exactly the members."""
        count = len(self.members)
        if not count or [len(stage.weights) for stage in self.stages] != list(range(1, count + 1)):
            raise KitError(f"{source} has {count} members, so its stages need 1, 2, ... {count} weights.")
        for stage in self.stages:
            checked(f"the weights in {source}", stage.weights, tuple[Amount, ...])
            checked(f"{source}: a stage's sum of weights", sum(stage.weights), Positive)

    @property
    def common_names(self) -> dict[str, str]:
        return {code: common for code, (common, _) in self.names.items()}

    def __str__(self) -> str:
        """The out-of-fold score in a sentence, with the search's notes."""
        text = "No out-of-fold score: that takes a labelled file that no run has seen."
        if self.report.get("score") is not None:
            text = "Out-of-fold {metric} {score:.3f} on {scored_on}.".format(**self.report)
        return "\n- ".join([text, *self.report.get("notes", [])])

    def table(self) -> pd.DataFrame:
        """A row per member, in order: its weight, and the time and thresholds of the blend that ends with it."""
        table = pd.DataFrame({"weight": self.stages[-1].weights, "CPU minutes so far": self.report.get("minutes")})
        table["scored by"] = [", ".join(member.scored_by) or "nothing" for member in self.members]
        table["ships"] = [", ".join(member.runs) for member in self.members]
        if self.edition.wants_decisions:
            table[["window threshold", "species threshold"]] = expit(
                [(stage.window_threshold, stage.species_threshold) for stage in self.stages]
            )
        return table.set_axis(pd.Index([member.name for member in self.members], name="member"))

    @cached_property
    def priors(self) -> Priors | None:
        return Priors(self.call_rates, self.classes) if self.call_rates else None

    def scores(self, timelines: Sequence[Sequence[Timeline]], file: StrPath) -> list[Scores]:
        """A file's scores by the first members, from the timelines of each one's runs."""
        name = below_soundscapes(file, self.edition.soundscape_dir, self.edition.test_dir)
        site, _, hour = parse_soundscape_name(name)
        window_s = self.edition.window_s
        duration_s = timelines[0][0].duration_s
        prior = self.priors.shift(site, hour) if self.priors else None
        count = count_windows(duration_s, window_s)
        return [
            member_scores(lines, count, window_s, self.rule, self.classes, self.site_species.get(site))._replace(
                duration_s=duration_s, spread=member.spread, prior=prior
            )
            for member, lines in zip(self.members, timelines)
        ]

    def answer(self, members: Sequence[Scores]) -> np.ndarray:
        """The submission's values, (windows, classes), from the scores of the first members."""
        return answer(members, self.rule, self.stages[len(members) - 1], self.edition.wants_decisions)

    def for_probabilities(self) -> "Blend":
        """This blend without the steps that only improve a submission's order, and distort probabilities."""
        rule = self.rule.without(*FOR_RANKING).replace(softmax=bool(self.calibration))
        return dataclasses.replace(self, rule=rule, call_rates=[])

    def probabilities(self, members: Sequence[Scores]) -> np.ndarray:
        """(windows, classes), never ranks or decisions, from the `scores` of a blend `for_probabilities`."""
        blended = average(members, self.stages[len(members) - 1].weights)
        scale, offset = self.calibration or (1, 0)
        logits = np.where(blended.windows <= RULED_OUT, ABSENT, scale * blended.windows + offset)
        return np.nan_to_num(probabilities(blended._replace(windows=logits), self.rule))

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"stages": [stage._asdict() for stage in self.stages]}

    @classmethod
    def from_json(cls, stored: dict[str, Any], source: StrPath) -> "Blend":
        try:
            parts: dict[str, Any] = {
                "edition": Edition(**stored["edition"]),
                "members": [Member(**member) for member in stored["members"]],
                "candidates": [Member(**member) for member in stored.get("candidates", stored["members"])],
                "stages": [Stage(**stage) for stage in stored["stages"]],
                # A blend that was stored without a `species_set` had its thresholds tuned for this one.
                "rule": PostProcessing(**{"species_set": "members"} | stored["rule"]),
            }
            blend = cls(**stored | parts)
            blend.check(source)
        except (KeyError, TypeError) as error:
            raise KitError(f"{source} does not describe a blend: {error!r}") from error
        return blend

    def save(self, path: StrPath) -> None:
        write_document(path, self.to_json())

    @classmethod
    def load(cls, path: StrPath) -> "Blend":
        if not Path(path).exists():
            raise KitError(f"There is no blend at {path}. Make one with 05_ensemble.")
        return cls.from_json(read_document(path), path)
