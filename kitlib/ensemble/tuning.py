"""Tuning post-processing and thresholds, and scoring a way of tuning on files that it did not see."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import log_expit

from kitlib.base.errors import KitError
from kitlib.competition.metrics import OwnMetric, class_auc
from kitlib.ensemble.oof import OutOfFold
from kitlib.inference.blend import Blend, Member
from kitlib.inference.postprocessing import ABSENT, RULED_OUT, STEPS, PostProcessing, Scores, Stage, answer, average

_THRESHOLDS = np.arange(-7, 7.1, 0.5).tolist()
_NEARBY = [(0, 0), (-0.5, 0), (0.5, 0), (-1, -1), (1, 1), (0, -1), (0, 1)]  # shifts of the two thresholds
_CALIBRATION_DOUBT = (0.25, 0.5)  # standard deviations of the scale and the offset, before any label
_WORST = -1e9  # what a NaN of a user's metric counts as: its scores may be negative


def smallest_gain(oof: OutOfFold) -> float:
    """A smaller change in score is taken for chance: 0.02 on two one-minute files, and 0.002 from 2,500 windows on."""
    gain = max(0.002, 0.1 / max(1, len(oof.windows)) ** 0.5)
    return gain * _scale(oof) if callable(oof.metric) else gain


def _scale(oof: OutOfFold) -> float:
    """How far a user's metric goes from knowing nothing to knowing all, against the AUC's 0.5. It may be in percent."""
    guesses = [np.full(oof.truth.shape, oof.truth.mean()), np.where(oof.truth, 0.999, 0.001)]
    blind, perfect = (oof.measure().function(oof.truth, guess > 0.5 if oof.decides else guess, 0) for guess in guesses)
    span = abs(perfect - blind)
    return span / 0.5 if 0 < span < np.inf else 1


def class_skill(oof: OutOfFold, scores: Scores) -> np.ndarray:
    """(classes,): how far each AUC is above chance. NaN where the files cannot tell, or the class is not known."""
    logits = scores.windows[oof.rows]
    known = ~np.isnan(logits).all(axis=0)
    return class_auc(oof.truth & known, np.nan_to_num(logits, nan=ABSENT)) - 0.5


def is_chance(oof: OutOfFold, skill: np.ndarray) -> bool:
    """Whether the mean of a `class_skill` is within two standard errors of guessing. False if nothing was judged."""
    judged = ~np.isnan(skill)
    positives = oof.truth.sum(axis=0)[judged]
    variances = (1 / positives + 1 / (len(oof.truth) - positives)) / 12  # of a random order's AUC
    return bool(skill[judged].sum() < 2 * np.sqrt(variances.sum()))


def judge(oof: OutOfFold, scores: Sequence[Scores], rule: PostProcessing, stage: Stage) -> float:
    """The metric of the members' blended `scores`; 0 where it has nothing to judge."""
    if oof.metric == "macro_auc" and rule.combine == "logit" and rule.keeps_order:
        values = scores[0].filled(average(scores, stage.weights).windows)  # the sigmoid would not change the order
    else:
        values = answer(scores, rule, stage, oof.decides)
    return float(np.nan_to_num(oof.score(values), nan=_WORST if callable(oof.metric) else 0))


def tune_thresholds(
    oof: OutOfFold, scores: Sequence[Scores], rule: PostProcessing, weights: Sequence[float]
) -> tuple[Stage, float]:
    """The stage with the best thresholds, and its score. They are tuned in turn, starting from the paper's."""
    stage = Stage(list(weights))
    if not oof.decides:
        return stage, judge(oof, scores, rule, stage)
    if rule.combine == "logit":
        scores = [average(scores, weights)]
        stage = Stage([1.0])
    names = ["window_threshold", "species_threshold", "window_threshold"] if rule.two_level else ["window_threshold"]
    for name in names:
        grid = sorted(_THRESHOLDS, key=lambda value: abs(value - getattr(stage, name)))  # ties stay nearest
        trials = [stage._replace(**{name: value}) for value in grid]  # type: ignore[arg-type]
        results = [judge(oof, scores, rule, trial) for trial in trials]
        stage = trials[int(np.argmax(results))]
    return stage._replace(weights=list(weights)), max(results)


def retune(oof: OutOfFold, scores: Sequence[Scores], rule: PostProcessing, stage: Stage) -> tuple[Stage, float]:
    """A quick `tune_thresholds` for a blend that differs by one member from the one that `stage` was tuned for."""
    blended = [average(scores, stage.weights)]
    shifts = _NEARBY if oof.decides else _NEARBY[:1]
    trials = [
        Stage([1.0], stage.window_threshold + window, stage.species_threshold + species) for window, species in shifts
    ]
    return max(((trial, judge(oof, blended, rule, trial)) for trial in trials), key=lambda pair: pair[1])


def fit(
    oof: OutOfFold, members: Sequence[Member], rule: PostProcessing, weights: Sequence[float] = ()
) -> tuple[Blend, float]:
    """The blend of `members` with tuned thresholds, and its score on `oof`. Weights are equal unless given."""
    scores = [oof.scores(member, rule) for member in members]
    stage, score = tune_thresholds(oof, scores, rule, weights or [1.0] * len(members))
    return Blend.of(oof.competition, members, rule, stage), score


def _applies(name: str, oof: OutOfFold) -> bool:
    """Whether a step would change what reaches the user."""
    submits = oof.competition.takes_submissions
    if name == "rivalry":
        return submits and any(line.softmax for files in oof.timelines.values() for runs in files for line in runs)
    if name == "prior" and not oof.call_rates:
        return False
    return {"": True, "decisions": oof.decides, "ranking": submits and not oof.decides}[STEPS[name].only_for]


def steps_to_try(oof: OutOfFold) -> list[dict]:
    """The changes to the post-processing that apply, and that these files can judge."""
    usable = [
        name for name, step in STEPS.items() if _applies(name, oof) and not (oof.is_focal and step.across_windows)
    ]
    return [{name: value} for name in usable for value in STEPS[name].tries]


def starting_rule(oof: OutOfFold, fixed: dict) -> PostProcessing:
    """What holds until the data says otherwise, with the steps that are `fixed`."""
    starts = {name: step.start for name, step in STEPS.items() if step.start and _applies(name, oof)}
    rule = PostProcessing(softmax=not oof.competition.takes_submissions).replace(**starts | fixed)
    idle = (
        {"combine": "rank", "prior": rule.prior or None}
        if oof.decides
        else {"combine": "vote", "species_set": "members"}
    )
    for name, value in idle.items():
        if getattr(rule, name) == value:
            raise KitError(f"rule: {name}={value!r} does nothing for the metric {oof.measure().label}.")
    return rule if oof.decides else rule.replace(two_level=False)


def tune_rule(oof: OutOfFold, members: Sequence[Member], weights: Sequence[float], fixed: dict) -> PostProcessing:
    """Try each post-processing step in turn, and keep those that pay. Settings in `fixed` stay as they are."""
    rule = starting_rule(oof, fixed)
    best = fit(oof, members, rule, weights)[1]
    for step in [*steps_to_try(oof), *({name: 0.0} for name, step in STEPS.items() if step.start)]:
        if not step.keys() & fixed.keys() and rule.replace(**step) != rule:
            score = fit(oof, members, rule.replace(**step), weights)[1]
            if score > best + smallest_gain(oof):
                rule = rule.replace(**step)
                best = score
    return rule


def calibrate(oof: OutOfFold, blend: Blend) -> list[float]:
    """Platt's scale and offset for the blend's probabilities. With few labels they stay near 1 and 0.

    Focal recordings cannot tell how common calls are: each has one.
    """
    if oof.is_focal:
        return [1.0, 0.0]
    rule = blend.for_probabilities().rule
    competition = oof.competition
    logits = average([oof.scores(member, rule) for member in blend.members], blend.stages[-1].weights).windows[oof.rows]
    usable = (logits > RULED_OUT) & np.isin(competition.classes, competition.scored_classes)
    logits = logits[usable].astype(float)
    signs = np.where(oof.truth[usable], 1, -1)

    def negative_log_posterior(values: np.ndarray) -> float:
        doubt = (((values - [1, 0]) / _CALIBRATION_DOUBT) ** 2).sum() / 2
        return doubt - log_expit(signs * (values[0] * logits + values[1])).sum()

    return minimize(negative_log_posterior, np.array([1.0, 0.0]), bounds=[(0.1, 10), (None, None)]).x.round(4).tolist()


def halves(oof: OutOfFold) -> list[np.ndarray]:
    """Two masks over the files: by site or recordist where there are several, else by file. None for a lone file."""
    groups = pd.factorize(oof.files["group"], sort=True)[0]
    first = (groups if groups.any() else np.arange(len(groups))) % 2 == 0
    return [first, ~first] if len(first) > 1 else []


def cross_fit(oof: OutOfFold, make_blend: Callable[[OutOfFold], Blend]) -> np.ndarray:
    """Values for all windows, each half of the files by a blend that was made on the other half."""
    counts = oof.files["count"].to_numpy()
    values = np.zeros((counts.sum(), len(oof.competition.classes)), bool if oof.decides else float)
    for half in halves(oof):
        values[half.repeat(counts)] = oof.only(half).answer(make_blend(oof.only(~half)))
    return values


def score_by_halves(oof: OutOfFold, values: np.ndarray, metric: str | OwnMetric = "") -> float:
    """The mean score of the two halves, whose scales differ after `cross_fit`. NaN with fewer than two files."""
    return float(pd.Series([oof.score(values, half[oof.file_of], metric) for half in halves(oof)], dtype=float).mean())
