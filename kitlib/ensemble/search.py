"""Choosing members: by score per CPU second under the time limit, or by the random removal of Schlüter 2021."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kitlib.base.errors import KitError, check_choice, listing
from kitlib.base.settings import Positive, checked
from kitlib.competition.metrics import METRICS
from kitlib.ensemble.oof import OutOfFold
from kitlib.ensemble.tuning import (
    calibrate,
    cross_fit,
    fit,
    retune,
    score_by_halves,
    smallest_gain,
    starting_rule,
    tune_rule,
    tune_thresholds,
)
from kitlib.inference.blend import Blend, Member
from kitlib.inference.own_step import OwnStep, apply_step, from_source, source_of
from kitlib.inference.postprocessing import FOR_RANKING, PostProcessing, Stage, average

# Kaggle's four logical cores are two physical ones, and its hosts vary: plan for 80% of the limit on those.
KAGGLE_CORES, PLANNED_SHARE = 2, 0.8
_SHORTLIST, _COVERING_WEIGHT = 4, 0.01
_RULE_MEMBERS = 6  # the post-processing is tuned on the first few


def search(
    oof: OutOfFold,
    time_limit_minutes: float | None = None,
    method: str = "forward",
    trials: int = 3,
    rule: dict | None = None,
    weights: Mapping[str, float] | None = None,
    postprocess: OwnStep | str | None = None,
) -> Blend:
    """The best blend that fits the time limit (the edition's unless given), ordered so that every prefix is good.

    Parameters
    ----------
    oof : from `predict_oof`.
    method : "forward" adds the member with the most gain per CPU second; "removal" is the paper's, over `trials`.
    rule : post-processing settings to fix. The others are tuned.
    weights : by name, for exactly the members of `oof`, in place of choosing among them. See `predict_oof`'s `members`.
    postprocess : a last step of your own, or its source: from a table like `out_of_fold`'s to a new one.

    The report's `score` is that of this whole procedure, run on one half of the files and scored on the other.
    A lone file scores the untuned blend.
    """
    check_choice("search method", method, ("forward", "removal"))
    edition, notes = oof.competition.edition.within(time_limit_minutes), list(oof.notes)
    fixed = rule or {}
    untuned, limit = starting_rule(oof, fixed), edition.time_limit_minutes
    minutes_per_second = edition.test_files * edition.test_file_s / 60 / 60 / KAGGLE_CORES  # for the hidden set
    everyone, source = [*oof.members, *oof.unscored], source_of(postprocess) if postprocess else ""
    by_hand = {
        str(name): checked(f"The weight of {name}", weight, Positive) for name, weight in (weights or {}).items()
    }
    if by_hand and set(by_hand) != {member.name for member in everyone}:
        raise KitError(f"`weights` must name exactly the members: {listing(member.name for member in everyone)}.")
    least = (
        _costs(everyone)[-1] if by_hand else min(member.seconds for member in oof.members or everyone)
    ) * minutes_per_second
    if least > PLANNED_SHARE * limit:
        kept = "These members need" if by_hand else "No member fits. The cheapest is kept, and needs"
        notes.append(f"{kept} {least:.1f} min of the {limit:g} that there are.")
    budget_s = max(PLANNED_SHARE * limit, least * (1 + 1e-9)) / minutes_per_second

    def make_blend(part: OutOfFold) -> Blend:
        # Without the scaling of files, which would make each of the many trials three times as slow.
        start = untuned.without(*FOR_RANKING).replace(**fixed).without("combine")
        if by_hand:
            members = sorted(oof.members, key=lambda member: -by_hand[member.name])
            shares = [by_hand[member.name] for member in members]
        else:
            pool = remove_at_random(part, start, trials) if method == "removal" else oof.members
            pool = pool if min(member.seconds for member in pool) <= budget_s else oof.members
            members, shares = _cover_classes(
                part, *_forward(part, pool, start, budget_s, method == "removal"), budget_s
            )
        return fit(part, members, tune_rule(part, members[:_RULE_MEMBERS], shares[:_RULE_MEMBERS], fixed), shares)[0]

    blend = Blend.of(oof.competition, [], untuned)
    report: dict[str, Any] = {"score": None, "metric": METRICS[oof.metric].label, "tuning_scores": []}
    if oof.members:
        blend = make_blend(oof)
        prefixes = [fit(oof, blend.members[: len(s.weights)], blend.rule, s.weights) for s in blend.stages]
        blend = dataclasses.replace(blend, stages=[prefix.stages[-1] for prefix, _ in prefixes])
        blend = dataclasses.replace(blend, calibration=calibrate(oof, blend))
        report |= _oof_score(oof, make_blend, untuned, by_hand, source, notes) | {
            "tuning_scores": [score for _, score in prefixes]
        }
    blend = _with_unscored(blend, oof.unscored, by_hand, budget_s)
    report |= {"minutes": [seconds * minutes_per_second for seconds in _costs(blend.members)], "notes": notes}
    stored: dict = {"site_species": oof.site_species, "call_rates": oof.call_rates, "postprocess": source}
    return dataclasses.replace(blend, edition=edition, report=report, candidates=[] if by_hand else everyone, **stored)


def _costs(members: Sequence[Member]) -> list[float]:
    """One core's seconds per minute of audio, for the first 1, 2, ... members."""
    passes = (member.passes or {member.name: member.seconds} for member in members)
    return [sum(so_far.values()) for so_far in itertools.accumulate(passes, operator.or_)]


def _with_unscored(blend: Blend, unscored: Sequence[Member], by_hand: dict[str, float], budget_s: float) -> Blend:
    """Those that fit come last. Unless they are weighed by hand, together they count as much as all the others."""
    members, stages = list(blend.members), list(blend.stages)
    for member in sorted(unscored, key=lambda member: (-by_hand.get(member.name, 0), member.seconds)):
        if _costs([*members, member])[-1] <= budget_s:
            members.append(member)
    added, last = members[len(stages) :], stages[-1] if stages else Stage([])
    share = sum(last.weights) / max(1, len(added)) or 1.0
    for member in added:
        stages.append(last := last._replace(weights=[*last.weights, by_hand.get(member.name, share)]))
    return dataclasses.replace(blend, members=members, stages=stages)


def _oof_score(
    oof: OutOfFold,
    make_blend: Callable[[OutOfFold], Blend],
    untuned: PostProcessing,
    by_hand: dict[str, float],
    source: str,
    notes: list[str],
) -> dict[str, Any]:
    if len(oof.files) == 1:  # it has no halves, but can judge a blend that was not tuned on it
        stage = Stage([by_hand.get(member.name, 1.0) for member in oof.members])
        values, judge = oof.answer(Blend.of(oof.competition, oof.members, untuned, stage)), oof.score
        how = "by the untuned blend of all members"
    else:
        values, judge = cross_fit(oof, make_blend), functools.partial(score_by_halves, oof)
        how = "each half scored by a search on the other"
    if source:
        notes.append(f"That is with your postprocess. Without it: {judge(values):.3f}.")
        own = apply_step(from_source(source), oof.table(values), oof.competition.classes)
        values = own > 0.5 if oof.decides else own
    return {"score": None if math.isnan(score := judge(values)) else score, "scored_on": f"{oof}, {how}"}


def _cover_classes(
    oof: OutOfFold, members: list[Member], weights: list[float], budget_s: float
) -> tuple[list[Member], list[float]]:
    """Add whoever knows a class that these do not, even if no file has it. It hardly counts for the others."""
    for member in sorted(oof.members, key=lambda member: member.seconds):
        if (
            oof.classes_of(member).difference(*map(oof.classes_of, members)) & set(oof.competition.classes)
            and _costs([*members, member])[-1] <= budget_s
        ):
            members, weights = [*members, member], [*weights, _COVERING_WEIGHT]
    return members, weights


def _forward(
    oof: OutOfFold, pool: Sequence[Member], rule: PostProcessing, budget_s: float, keep_all: bool
) -> tuple[list[Member], list[float]]:
    """Start with the best single member, and add one at a time. With `keep_all`, only order them."""
    singles = {member: fit(oof, [member], rule) for member in pool if member.seconds <= budget_s}
    first = max(singles, key=lambda member: (singles[member][1], -member.seconds))
    members, weights, stage, best = [first], [1.0], singles[first][0].stages[0], singles[first][1]
    # What each other member gained per CPU second when it was last tried, or what it lost.
    blended, worth = oof.scores(first, rule), {member: math.inf for member in singles if member is not first}

    def extra_seconds(member: Member) -> float:
        return max(1e-3, _costs([*members, member])[-1] - _costs(members)[-1])

    def score_with(member: Member, weight: float) -> float:
        trial = stage._replace(weights=[sum(weights), weight])
        return retune(oof, [blended, oof.scores(member, rule)], rule, trial)[1]

    while worth := {member: value for member, value in worth.items() if _costs([*members, member])[-1] <= budget_s}:
        # Gains shrink as the blend grows, so after the first round only the most promising are tried again.
        tried = sorted(worth, key=worth.__getitem__, reverse=True)[: _SHORTLIST if len(members) > 1 else None]
        gains = {member: score_with(member, 1.0) - best for member in tried}
        worth |= {member: gain / extra_seconds(member) if gain > 0 else gain for member, gain in gains.items()}
        chosen, weight = max(tried, key=worth.__getitem__), 1.0
        if not keep_all:
            lighter = score_with(chosen, 0.5) - best
            weight = 0.5 if lighter > gains[chosen] + smallest_gain(oof) / 2 else 1.0
            # A member that does no visible harm stays: averaging tends to pay on new data.
            if max(gains[chosen], lighter) < -smallest_gain(oof):
                break
        blended = average([blended, oof.scores(chosen, rule)], [sum(weights), weight])
        members, weights = [*members, chosen], [*weights, weight]
        stage, score = tune_thresholds(oof, [blended], rule, [1.0])
        best = max(best, score)
        del worth[chosen]
    return members, weights


def remove_at_random(oof: OutOfFold, rule: PostProcessing, trials: int = 3) -> list[Member]:
    """Schlüter's search: from all members, drop random ones while that improves the score. The best of `trials`."""
    rng, outcomes = np.random.default_rng(0), []
    blend, start = fit(oof, oof.members, rule)
    for _ in range(max(1, trials)):
        kept, stage, best, improved = oof.members, blend.stages[-1], start, True
        while improved:
            improved = False
            for member in [kept[index] for index in rng.permutation(len(kept))]:
                if rest := [other for other in kept if other is not member]:
                    scores = [oof.scores(other, rule) for other in rest]
                    trial, score = retune(oof, scores, rule, stage._replace(weights=[1.0] * len(rest)))
                    if score > best:
                        kept, stage, best, improved = rest, trial, score, True
        outcomes.append((best, kept))
    return max(outcomes, key=lambda outcome: outcome[0])[1]
