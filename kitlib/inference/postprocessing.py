"""Post-processing, in plain NumPy.

`pool_windows` turns a run's timeline into logits per window, and `member_scores` averages those of a member's runs.
`answer` blends the members, and gives `probabilities` or `decisions`.
"""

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
_RARE = -5.0  # the logit of a class that no member knows, before its prior is added
_QUIET_ODDS = 0.05  # the odds of all classes together, in a window without a call
_FEWEST_CLASSES = 5  # for `file_floor`: with fewer, the median logit may belong to a class that calls
_LONG_HOP = 3  # in windows. The species set comes from long windows of twice this, 30 s, which overlap by half


class Step(NamedTuple):
    """What the kit must know of a post-processing step."""

    acts_on: Literal["logits", "probabilities", "blend"]  # in `pool_windows`, in `probabilities`, or in `answer`
    tries: tuple = ()  # values for the search
    only_for: Literal["", "ranking", "decisions"] = ""  # only for a submission with such a metric
    start: float = 0.0  # the value that the search starts from, if that is not off
    across_windows: bool = False  # then focal recordings cannot tune it: each is one window, of no site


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
    softmax: bool = False  # those members give their softmax's log-odds, in place of `rivalry`
    overlap: bool = False  # TTA: average each window with the two that overlap it by half
    file_floor: Share = 0.0  # lower a file's logits by this share of `_excess_floor`
    prior: Share = 0.0  # add this share of the site's and the hour's log-odds
    smoothing: Share = 0.0  # the share of a window's probability that comes from its two neighbours
    file_max: Amount = 0.0  # probabilities are scaled by the class's maximum in the file, to this power
    two_level: bool = True  # decisions need the class in the file's species set too
    species_set: Literal["blend", "members"] = "blend"  # from the blend's best long window, or each member's
    combine: Literal["logit", "rank", "vote"] = "logit"  # what is averaged over the members

    @property
    def keeps_order(self) -> bool:
        """Whether probabilities are in the order of their logits."""
        return not any(getattr(self, name) for name, step in STEPS.items() if step.acts_on == "probabilities")

    def without(self, *steps: str) -> "PostProcessing":
        """A copy with these steps at their defaults."""
        return self.replace(**{step: getattr(PostProcessing, step) for step in steps})

    def logits(self, timeline: Timeline) -> np.ndarray:
        """(entries, classes), as the rule reads them from a timeline."""
        values = timeline.peaks if self.pooling == "max" else timeline.logits
        if not timeline.softmax:
            return values
        # "No call" takes part, with a logit of 0.
        normaliser = np.logaddexp.reduce(values, axis=1, keepdims=True, initial=0)
        if self.softmax:
            log_p = values - normaliser
            return log_p - np.log(-np.expm1(log_p.clip(max=-1e-6)))  # log(p / (1 - p))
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
        return np.ceil(self.counts / _LONG_HOP).astype(int)

    @staticmethod
    def join(files: Sequence["Scores"]) -> "Scores":
        """One member's scores for several files, one after another."""
        priors = [scores.prior for scores in files if scores.prior is not None]
        return Scores(
            windows=np.concatenate([scores.windows for scores in files]),
            species=np.concatenate([scores.species for scores in files]),
            counts=np.concatenate([scores.counts for scores in files]),
            spread=files[0].spread,
            prior=np.concatenate(priors) if priors else None,
        )

    def only(self, keep: np.ndarray) -> "Scores":
        """The files where the mask `keep` holds."""
        return self._replace(
            windows=self.windows[keep.repeat(self.counts)],
            species=self.species[keep.repeat(self.long_counts)],
            counts=self.counts[keep],
            prior=None if self.prior is None else self.prior[keep],
        )

    def filled(self, logits: np.ndarray) -> np.ndarray:
        """(windows, classes) `logits`, in which a class that no member knows has its prior, or else is absent."""
        if self.prior is None:
            return np.fmax(logits, ABSENT)
        return np.where(np.isnan(logits), _RARE + self.prior.repeat(self.counts, axis=0), logits)


def pool_windows(timeline: Timeline, count: int, window_s: float, rule: PostProcessing) -> Scores:
    """A file's first `count` windows, in the timeline's own classes."""
    starts = np.arange(count) * window_s
    windows = rule.logits(timeline.pool(starts, starts + window_s))
    if rule.overlap and 1 < count < len(timeline.times):  # with one logit a window, it would only move calls
        straddling = rule.logits(timeline.pool(starts[1:] - window_s / 2, starts[1:] + window_s / 2))
        straddling = np.vstack([windows[:1], straddling, windows[-1:]])
        windows = windows / 2 + (straddling[:-1] + straddling[1:]) / 4
    if not rule.two_level:  # no species set is read, so any rows of the right number do
        return Scores(windows, windows[::_LONG_HOP], np.array([count]))
    return Scores(windows, _long_windows(timeline, count * window_s, _LONG_HOP * window_s, rule), np.array([count]))


def _long_windows(timeline: Timeline, duration_s: float, hop_s: float, rule: PostProcessing) -> np.ndarray:
    """Logits for the species set. They have no `rivalry`, or the loudest bird would push the others out of the set."""
    ends = np.append(np.arange(hop_s, duration_s, hop_s), duration_s)
    if rule.species_set == "members":  # each row holds this run's best, so that blending averages the bests
        best = timeline.pool(ends - 2 * hop_s, ends).logits.max(axis=0)
        return np.tile(best, (len(ends), 1))
    ends = ends.clip(min=min(2 * hop_s, duration_s))  # whole windows only
    return timeline.pool(ends - 2 * hop_s, ends).logits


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
    runs = [_in_columns(pool_windows(line, count, window_s, rule), line.classes, classes) for line in timelines]
    scores = average(runs, [1.0] * len(runs))
    return scores if possible is None else _masked(scores, np.isin(classes, possible), ABSENT)


def _in_columns(scores: Scores, run_classes: Sequence[str], classes: Sequence[str]) -> Scores:
    """A run's scores, laid out for `classes`. Those that it lacks are NaN."""
    if run_classes == classes:
        return scores
    position = {name: index for index, name in enumerate(run_classes)}
    columns = np.array([position.get(name, -1) for name in classes])
    return _masked(Scores(scores.windows[:, columns], scores.species[:, columns], scores.counts), columns >= 0, np.nan)


def _masked(scores: Scores, keep: np.ndarray, value: float) -> Scores:
    """With `value` for the classes outside the mask `keep`."""
    return Scores(np.where(keep, scores.windows, value), np.where(keep, scores.species, value), scores.counts)


def average(members: Sequence[Scores], weights: Sequence[float]) -> Scores:
    """The weighted mean of logits, each class over the members that know it.

    Dividing by each member's `spread` gives the order of a sum of standardised logits, and keeps the scale of logits.
    """
    scaled = [weight / member.spread for member, weight in zip(members, weights)]
    return members[0]._replace(
        windows=_nan_mean([member.windows for member in members], scaled),
        species=_nan_mean([member.species for member in members], scaled),
        spread=sum(weights) / sum(scaled),
    )


def _nan_mean(arrays: Sequence[np.ndarray], weights: Sequence[float]) -> np.ndarray:
    """The weighted mean of those arrays that are not NaN at a place. The two shortcuts keep the search fast."""
    if len(arrays) == 1:
        return arrays[0]
    mean = np.asarray(sum(values * (weight / sum(weights)) for values, weight in zip(arrays, weights)))
    if not np.isnan(mean.sum()):
        return mean
    total = sum(np.where(np.isnan(values), 0, weight * values) for values, weight in zip(arrays, weights))
    known_weight = sum(np.float32(weight) * ~np.isnan(values) for values, weight in zip(arrays, weights))
    return total / np.where(known_weight, known_weight, np.nan)


def probabilities(scores: Scores, rule: PostProcessing) -> np.ndarray:
    """(windows, classes): sigmoids, lowered, smoothed and scaled within each file. NaN stays NaN.

    The rows are those of all files, one after another: `scores.counts` tells them apart.
    """
    logits = scores.windows.astype(np.float64)  # float32 would round confident scores into ties
    firsts = scores.counts.cumsum() - scores.counts
    if rule.file_floor:
        for file_logits in np.split(logits, firsts[1:]):
            file_logits -= rule.file_floor * _excess_floor(file_logits)
    if rule.prior and scores.prior is not None:
        logits += rule.prior * scores.prior.repeat(scores.counts, axis=0)
    values = expit(logits)
    if rule.smoothing:
        rows = np.arange(len(values))  # a file's first and last window stand in for their missing neighbours
        before = np.maximum(rows - 1, firsts.repeat(scores.counts))
        after = np.minimum(rows + 1, (firsts + scores.counts - 1).repeat(scores.counts))
        values = (1 - rule.smoothing) * values + rule.smoothing * (values[before] + values[after]) / 2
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
    """(windows, classes) booleans. By Schlüter's two-level rule, a class must be in its file's species set too."""
    if rule.keeps_order:  # which spares the search the sigmoids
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
    if decide and rule.combine == "vote":
        votes = [np.where(np.isnan(member.windows), np.nan, decisions(member, rule, stage)) for member in members]
        return _nan_mean(votes, stage.weights) > 0.5 + 1e-6
    if decide:
        return decisions(average(members, stage.weights), rule, stage)
    if rule.combine == "rank":
        values = _nan_mean([ranks(probabilities(member, rule)) for member in members], stage.weights)
    else:
        values = probabilities(average(members, stage.weights), rule)
    if members[0].prior is None:  # NaN is a class that no member knows
        return np.nan_to_num(values)
    return np.where(np.isnan(values), expit(members[0].filled(values)), values)
