"""Post-processing: from timelines to window scores, and from members' scores to one answer. Plain NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

from kitlib.base.settings import Amount, Checked, Share
from kitlib.inference.timeline import Timeline

ABSENT = -30.0  # the logit of a class that is ruled out
RULED_OUT = ABSENT + 1e-3  # at or below this, since a blend's mean of ABSENT is rounded
_RARE = -5.0  # the logit of a class that only the prior knows, at an ordinary place and time
_QUIET_ODDS = 0.05  # of all classes together, where none calls
_FEWEST_CLASSES = 5  # of fewer, the median may be a class that calls
SPECIES_WINDOWS = 6  # the species set comes from windows this many times as long: 30 s
_SPECIES_HOP = SPECIES_WINDOWS // 2  # they overlap by half


class Step(NamedTuple):
    """What the kit must know of a post-processing step."""

    acts_on: Literal["logits", "probabilities", "blend"]  # in `pool_windows`, in `probabilities`, or in `answer`
    tries: tuple = ()  # values for the search
    only_for: Literal["", "ranking", "decisions"] = ""  # a submission with such a metric; `predict` does without
    start: float = 0.0  # if the search starts with it on
    across_windows: bool = False  # a focal recording is scored as one window, of no site, and cannot judge it


STEPS = {
    "rivalry": Step("logits", (0.0,)),
    "pooling": Step("logits", ("max",)),
    "overlap": Step("logits", (True,), across_windows=True),
    "smoothing": Step("probabilities", (0.2, 0.4), across_windows=True),
    "two_level": Step("logits", (False,), "decisions"),
    "file_floor": Step("probabilities", (0.5,), "ranking", start=0.5, across_windows=True),
    "file_max": Step("probabilities", (0.5, 1.0), "ranking", start=0.5, across_windows=True),
    "combine": Step("blend", ("rank",), "ranking"),
    "prior": Step("probabilities", (0.2, 0.5), "ranking", start=0.2, across_windows=True),
    "softmax": Step("logits"),
    "species_set": Step("logits", only_for="decisions"),
}
FOR_RANKING = [name for name, step in STEPS.items() if step.only_for == "ranking"]


@dataclass(frozen=True)
class PostProcessing(Checked):
    """The value of each of `STEPS`. A blend holds them as its `rule`, and docs/settings.md explains them."""

    noun = "post-processing step"

    pooling: Literal["own", "max"] = "own"  # within a window
    rivalry: Share = 0.5  # for members trained with softmax: from their logits (0) to their log-softmax (1)
    softmax: bool = False  # they give their softmax's log-odds instead, so that one call is not several classes
    overlap: bool = False  # TTA: average each window with the two that overlap it by half
    file_floor: Share = 0.0  # of what a file's median logit is too high for absent classes, this is taken off
    prior: Share = 0.0  # of the site's and the hour's log-odds is added
    smoothing: Share = 0.0  # of a window's probability comes from its two neighbours
    file_max: Amount = 0.0  # probabilities are scaled by the class's maximum in the file, to this power
    two_level: bool = True  # decisions need the class in the file's species set too
    species_set: Literal["blend", "members"] = "blend"  # from the blend's best long window, or each member's
    combine: Literal["logit", "rank", "vote"] = "logit"  # what is averaged over the members

    @property
    def keeps_order(self) -> bool:
        """Whether probabilities are in the order of their logits."""
        return not any(getattr(self, name) for name, step in STEPS.items() if step.acts_on == "probabilities")

    def without(self, *steps: str) -> "PostProcessing":
        return self.replace(**{step: getattr(PostProcessing, step) for step in steps})

    def logits(self, timeline: Timeline) -> np.ndarray:
        """(entries, classes), as the rule reads them from a timeline."""
        values = timeline.peaks if self.pooling == "max" else timeline.logits
        if not timeline.softmax:
            return values
        # "No call" takes part, with a logit of 0.
        normaliser = np.logaddexp.reduce(values, axis=1, keepdims=True, initial=0)
        if self.softmax:
            return values - normaliser - np.log(-np.expm1((values - normaliser).clip(max=-1e-6)))
        return values - self.rivalry * normaliser


class Stage(NamedTuple):
    """How to blend a number of members. The thresholds are logits."""

    weights: list[float]
    window_threshold: float = -1.5  # the paper's probability of 0.18
    species_threshold: float = 0.0


class Scores(NamedTuple):
    """Logits of one member, or of a blend, for some files. NaN marks a class that it was not trained on."""

    windows: np.ndarray  # (windows, classes)
    species: np.ndarray  # (long windows, classes), for the species set
    counts: np.ndarray  # (files,): windows in each
    duration_s: float = 0.0  # of a single file, as it was scored
    cost_s: float = 0.0  # the time that this member took for that file
    spread: float = 1.0  # of this member's logits: blending divides by it
    prior: np.ndarray | None = None  # (files, classes): log-odds by site and hour, against the class's usual ones

    @property
    def long_counts(self) -> np.ndarray:
        """(files,): long windows in each."""
        return -(-self.counts // _SPECIES_HOP)

    @staticmethod
    def join(files: Sequence["Scores"]) -> "Scores":
        windows, species, counts = map(np.concatenate, zip(*(scores[:3] for scores in files)))
        priors = [scores.prior for scores in files if scores.prior is not None]
        return Scores(
            windows, species, counts, spread=files[0].spread, prior=np.concatenate(priors) if priors else None
        )

    def only(self, keep: np.ndarray) -> "Scores":
        """The files where the mask `keep` holds."""
        windows, species = self.windows[keep.repeat(self.counts)], self.species[keep.repeat(self.long_counts)]
        prior = None if self.prior is None else self.prior[keep]
        return self._replace(windows=windows, species=species, counts=self.counts[keep], prior=prior)

    def filled(self, logits: np.ndarray) -> np.ndarray:
        """(windows, classes) `logits`, in which a class that no member knows has its prior, or else is absent."""
        if self.prior is None:
            return np.fmax(logits, ABSENT)
        return np.where(np.isnan(logits), _RARE + self.prior.repeat(self.counts, axis=0), logits)


def pool_windows(timeline: Timeline, count: int, window_s: float, rule: PostProcessing) -> Scores:
    """A file's first `count` windows, in the timeline's own classes."""

    def pooled(starts: np.ndarray) -> np.ndarray:
        return rule.logits(timeline.pool(starts, starts + window_s))

    starts = np.arange(count) * window_s
    windows = pooled(starts)
    if rule.overlap and 1 < count < len(timeline.times):  # with one logit a window, it would only move calls
        between = np.vstack([windows[:1], pooled(starts[1:] - window_s / 2), windows[-1:]])
        windows = windows / 2 + (between[:-1] + between[1:]) / 4
    if not rule.two_level:
        return Scores(windows, windows[::_SPECIES_HOP], np.array([count]))  # no species set is read
    # Long windows have no rivalry, or the loudest bird of half a minute would push the others out of the set.
    length = SPECIES_WINDOWS * window_s
    ends = np.r_[np.arange(length / 2, count * window_s, length / 2), count * window_s]
    if rule.species_set == "members":
        species = timeline.pool(ends - length, ends).logits.max(axis=0, keepdims=True).repeat(len(ends), axis=0)
    else:
        ends = ends.clip(min=min(length, ends[-1]))  # whole windows only
        species = timeline.pool(ends - length, ends).logits
    return Scores(windows, species, np.array([count]))


def in_columns(scores: Scores, own: Sequence[str], classes: Sequence[str]) -> Scores:
    """Scores for the classes `own`, laid out for `classes`."""
    if own == classes:
        return scores
    position = {name: index for index, name in enumerate(own)}
    columns = np.array([position.get(name, -1) for name in classes])
    windows, species = (np.where(columns >= 0, part[:, columns], np.nan) for part in scores[:2])
    return Scores(windows, species, scores.counts)


def member_scores(
    timelines: Sequence[Timeline],
    count: int,
    window_s: float,
    rule: PostProcessing,
    classes: list[str],
    possible: list[str] | None = None,
) -> Scores:
    """A member's scores for one file, from the timeline of each of its runs.

    If `possible` is given, all other classes are ruled out.
    """
    scores = average(
        [in_columns(pool_windows(line, count, window_s, rule), line.classes, classes) for line in timelines]
    )
    if possible is None:
        return scores
    keep = np.isin(classes, possible)
    return Scores(np.where(keep, scores.windows, ABSENT), np.where(keep, scores.species, ABSENT), scores.counts)


def average(members: Sequence[Scores], weights: Sequence[float] | None = None) -> Scores:
    """The weighted mean of logits, each class over the members that know it.

    Dividing by each member's `spread` gives the order of a sum of standardised logits, and keeps the scale of logits.
    """
    weights = [1.0] * len(members) if weights is None else weights
    scaled = [weight / member.spread for member, weight in zip(members, weights)]
    windows, species = (_known_mean(arrays, scaled) for arrays in zip(*(member[:2] for member in members)))
    return members[0]._replace(windows=windows, species=species, spread=sum(weights) / sum(scaled))


def _known_mean(arrays: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    if len(arrays) == 1:
        return arrays[0]
    plain = sum(values * (weight / sum(weights)) for values, weight in zip(arrays, weights))
    if not np.isnan(np.sum(plain)):
        return np.asarray(plain)
    total, weight_sum = np.zeros_like(arrays[0]), np.zeros_like(arrays[0])
    for values, weight in zip(arrays, weights):
        known = ~np.isnan(values)
        total += np.where(known, weight * values, 0)
        weight_sum += np.float32(weight) * known
    with np.errstate(invalid="ignore"):
        return total / weight_sum


def probabilities(scores: Scores, rule: PostProcessing) -> np.ndarray:
    """(windows, classes): sigmoids, lowered, smoothed and scaled within each file. NaN stays NaN.

    The rows are those of all files, one after another: `scores.counts` tells them apart.
    """
    logits = scores.windows.astype(np.float64)  # float32 would round confident scores into ties
    firsts = scores.counts.cumsum() - scores.counts
    if rule.file_floor:
        for first, count in zip(firsts, scores.counts):
            logits[first : first + count] -= rule.file_floor * _excess_floor(logits[first : first + count])
    if rule.prior and scores.prior is not None:
        logits += rule.prior * scores.prior.repeat(scores.counts, axis=0)
    values = expit(logits)
    if rule.smoothing:
        before, after, lasts = np.roll(values, 1, axis=0), np.roll(values, -1, axis=0), firsts + scores.counts - 1
        before[firsts], after[lasts] = values[firsts], values[lasts]
        values = (1 - rule.smoothing) * values + rule.smoothing * (before + after) / 2
    if rule.file_max:
        values *= (np.maximum.reduceat(values, firsts) ** rule.file_max).repeat(scores.counts, axis=0)
    return values


def _excess_floor(logits: np.ndarray) -> float:
    """How far an unfamiliar background has lifted a file's (windows, classes) logits, most of which are absences."""
    possible = logits[logits > RULED_OUT]
    classes = possible.size / len(logits)
    if classes < _FEWEST_CLASSES or len(logits) == 1:  # one window cannot tell a background from a call
        return 0
    return max(0, np.median(possible) - np.log(_QUIET_ODDS / classes))


def decisions(scores: Scores, rule: PostProcessing, stage: Stage) -> np.ndarray:
    """(windows, classes) booleans: Schlüter's two-level rule."""
    if rule.keeps_order:
        detected = scores.windows > stage.window_threshold
    else:
        detected = probabilities(scores, rule) > expit(stage.window_threshold)
    if rule.two_level:
        firsts = scores.long_counts.cumsum() - scores.long_counts
        in_set = np.logical_or.reduceat(scores.species > stage.species_threshold, firsts)
        detected &= in_set.repeat(scores.counts, axis=0)
    return detected


def ranks(values: np.ndarray) -> np.ndarray:
    """Each column's ranks, strictly between 0 and 1. Ties share their mean rank, and NaN stays NaN."""
    return pd.DataFrame(values).rank().to_numpy() / (len(values) + 1)


def answer(members: Sequence[Scores], rule: PostProcessing, stage: Stage, decide: bool) -> np.ndarray:
    """What is submitted, and what validation scores: (windows, classes) decisions, or scores from 0 to 1."""
    if rule.combine == "vote" and decide:
        votes = [np.where(np.isnan(member.windows), np.nan, decisions(member, rule, stage)) for member in members]
        return _known_mean(votes, stage.weights) > 0.5 + 1e-6
    if decide:
        return decisions(average(members, stage.weights), rule, stage)
    if rule.combine == "rank":
        values = _known_mean([ranks(probabilities(member, rule)) for member in members], stage.weights)
    else:
        values = probabilities(average(members, stage.weights), rule)
    if members[0].prior is None:
        return np.nan_to_num(values)
    return np.where(np.isnan(values), expit(members[0].filled(values)), values)
