"""Tuning what comes after the networks, and scoring a way of tuning on files that it did not see."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib.competition.metrics import METRICS
from kitlib.ensemble.heldout import HeldOut
from kitlib.inference.windows import ABSENT, Rule, Scores, Stage, answer, average

PAPER_THRESHOLDS = (-1.5, 0.0)  # probabilities of 0.18 and 0.5
_THRESHOLDS = np.arange(-7, 7.1, 0.5).tolist()
_NEARBY = [(0, 0), (-0.5, 0), (0.5, 0), (-1, -1), (1, 1), (0, -1), (0, 1)]  # shifts of the two thresholds
_ACROSS_WINDOWS = {"overlap", "smoothing", "file_max"}  # a focal recording is scored as a single window


class Plan(NamedTuple):
    """Candidates by their number, and how to blend them."""

    order: list[int]
    stage: Stage
    rule: Rule

    def answer(self, held: HeldOut) -> np.ndarray:
        members = [held.scores(candidate, self.rule) for candidate in self.order]
        return answer(members, self.rule, self.stage, METRICS[held.metric].decisions)


class Fitted(NamedTuple):
    plan: Plan
    score: float  # on the files that it was tuned on


def smallest_gain(held: HeldOut) -> float:
    """A smaller change in score is taken for chance: 0.02 on two one-minute files, and 0.002 from 2,500 windows on."""
    return max(0.002, 0.1 / max(1, len(held.windows)) ** 0.5)


def untuned_plan(order: Sequence[int], rule: Rule) -> Plan:
    """Equal weights, and the paper's thresholds."""
    return Plan(list(order), Stage([1.0] * len(order), *PAPER_THRESHOLDS), rule)


def judge(held: HeldOut, members: Sequence[Scores], rule: Rule, stage: Stage) -> float:
    """The score of a blend; 0 where the metric has nothing to judge."""
    if held.metric == "macro_auc" and rule.combine == "logit" and rule.keeps_order:
        values = np.fmax(average(members, stage.weights).windows, ABSENT)  # the sigmoid would not change the order
    else:
        values = answer(members, rule, stage, METRICS[held.metric].decisions)
    return float(np.nan_to_num(held.score(values)))


def tune_thresholds(
    held: HeldOut, members: Sequence[Scores], rule: Rule, weights: Sequence[float]
) -> tuple[Stage, float]:
    """The stage with the best thresholds, and its score. They are tuned in turn, starting from the paper's."""
    stage = Stage(list(weights), *PAPER_THRESHOLDS)
    if not METRICS[held.metric].decisions:
        return stage, judge(held, members, rule, stage)
    if rule.combine == "logit":
        members, stage = [average(members, weights)], stage._replace(weights=[1.0])
    for name in ["window_threshold", *["species_threshold", "window_threshold"] * rule.two_level]:
        grid = sorted(_THRESHOLDS, key=lambda value: abs(value - getattr(stage, name)))  # ties stay nearest
        trials = [stage._replace(**{name: value}) for value in grid]  # type: ignore[arg-type]
        scores = [judge(held, members, rule, trial) for trial in trials]
        stage = trials[int(np.argmax(scores))]
    return stage._replace(weights=list(weights)), max(scores)


def retune(held: HeldOut, members: Sequence[Scores], rule: Rule, stage: Stage) -> tuple[Stage, float]:
    """A quick `tune_thresholds` for a blend that differs by one member from the one that `stage` was tuned for."""
    blended, shifts = [average(members, stage.weights)], _NEARBY if METRICS[held.metric].decisions else _NEARBY[:1]
    trials = [
        Stage([1.0], stage.window_threshold + window, stage.species_threshold + species) for window, species in shifts
    ]
    return max(((trial, judge(held, blended, rule, trial)) for trial in trials), key=lambda pair: pair[1])


def fit(held: HeldOut, order: Sequence[int], rule: Rule, weights: Sequence[float] = ()) -> Fitted:
    """The plan for given candidates, with equal weights unless given, and its score on `held`."""
    members = [held.scores(candidate, rule) for candidate in order]
    stage, score = tune_thresholds(held, members, rule, weights or [1.0] * len(order))
    return Fitted(Plan(list(order), stage, rule), score)


def steps_to_try(held: HeldOut) -> list[dict]:
    """Changes to a `Rule` that these files can judge, and that would reach the user."""
    softmax = any(line.softmax for candidate in held.candidates for file in candidate.timelines for line, _ in file)
    # Not a rivalry of 1: it leaves no probability above 0.5, and so nothing to detect or to teach.
    steps: list[dict] = [{"rivalry": 0.0}] if softmax else []
    steps += [{"pooling": "max"}, {"overlap": True}, {"smoothing": 0.2}, {"smoothing": 0.4}]
    if METRICS[held.metric].decisions:
        steps += [{"two_level": False}]
    elif _submits_ranks(held):
        steps += [{"file_floor": 0.5}, {"file_max": 0.5}, {"file_max": 1.0}, {"combine": "rank"}]
    return [step for step in steps if not (held.is_focal and step.keys() & _ACROSS_WINDOWS)]


def _submits_ranks(held: HeldOut) -> bool:
    return held.competition.takes_submissions and not METRICS[held.metric].decisions


def starting_rule(held: HeldOut, fixed: dict) -> Rule:
    """What holds until the data says otherwise. A ranking metric compares files, so their scales matter there."""
    strength = 0.5 * _submits_ranks(held)
    return Rule(file_floor=strength, file_max=strength).replace(**fixed)


def tune_rule(held: HeldOut, order: Sequence[int], weights: Sequence[float], fixed: dict) -> Rule:
    """Try each step after the networks in turn, and keep those that pay. Settings in `fixed` stay as they are."""
    plan, best = fit(held, order, starting_rule(held, fixed), weights)
    for step in [*steps_to_try(held), {"file_floor": 0.0}, {"file_max": 0.0}]:
        if not step.keys() & fixed.keys() and plan.rule.replace(**step) != plan.rule:
            trial, score = fit(held, order, plan.rule.replace(**step), weights)
            if score > best + smallest_gain(held):
                plan, best = trial, score
    return plan.rule


def halves(held: HeldOut) -> list[np.ndarray]:
    """Two masks over the files: by site or recordist where there are several, else by file. None for a lone file."""
    groups = pd.factorize(held.files["group"], sort=True)[0]
    first = (groups if groups.any() else np.arange(len(groups))) % 2 == 0
    return [first, ~first] if len(first) > 1 else []


def cross_fit(held: HeldOut, make_plan: Callable[[HeldOut], Plan]) -> np.ndarray:
    """Values for all windows, each half of the files by a plan that was made on the other half."""
    counts = held.files["count"].to_numpy()
    values = np.zeros((counts.sum(), len(held.competition.classes)), bool if METRICS[held.metric].decisions else float)
    for half in halves(held):
        values[half.repeat(counts)] = make_plan(held.only(~half)).answer(held.only(half))
    return values


def score_by_halves(held: HeldOut, values: np.ndarray, metric: str = "") -> float:
    """The mean score of the two halves, whose scales differ after `cross_fit`. NaN with fewer than two files."""
    return float(
        pd.Series([held.score(values, half[held.file_of], metric) for half in halves(held)], dtype=float).mean()
    )


def cross_score(held: HeldOut, make_plan: Callable[[HeldOut], Plan]) -> float:
    """How well a way of making plans does on files that it did not see."""
    return score_by_halves(held, cross_fit(held, make_plan))
