"""Choosing members: by score per CPU second under the time limit, or by the random removal of Schlüter 2021."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kitlib.base.errors import check_choice
from kitlib.competition.metrics import METRICS
from kitlib.ensemble.oof import OutOfFold
from kitlib.ensemble.tuning import (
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
from kitlib.inference.postprocessing import PostProcessing, average

# Kaggle's four logical cores are two physical ones, and its hosts vary: plan for 80% of the limit on those.
KAGGLE_CORES, PLANNED_SHARE = 2, 0.8
_SHORTLIST = 4
_RULE_MEMBERS = 6  # the post-processing is tuned on the first few


def search(
    oof: OutOfFold,
    time_limit_minutes: float | None = None,
    method: str = "forward",
    trials: int = 3,
    rule: dict | None = None,
) -> Blend:
    """The best blend that fits the time limit (the edition's unless given), ordered so that every prefix is good.

    Parameters
    ----------
    oof : from `predict_oof`.
    method : "forward" adds the member with the most gain per CPU second; "removal" is the paper's, over `trials`.
    rule : post-processing settings to fix. The others are tuned.

    The report's `score` is that of this whole procedure, run on one half of the files and scored on the other.
    A lone file scores the untuned blend.
    """
    check_choice("search method", method, ("forward", "removal"))
    edition, notes = oof.competition.edition.within(time_limit_minutes), list(oof.notes)
    fixed = (rule or {}) | ({} if oof.decides else {"two_level": False})
    untuned, limit = starting_rule(oof, fixed), edition.time_limit_minutes
    minutes_per_second = edition.test_files * edition.test_file_s / 60 / 60 / KAGGLE_CORES  # for the hidden set
    cheapest = sorted(oof.members, key=lambda member: member.seconds)
    if (least := cheapest[0].seconds * minutes_per_second) > PLANNED_SHARE * limit:
        notes.append(f"No member fits into {limit:g} min. The cheapest, which needs {least:.1f} min, is kept.")
    budget_s = max(PLANNED_SHARE * limit / minutes_per_second, cheapest[0].seconds)

    def make_blend(part: OutOfFold) -> Blend:
        # Without the scaling of files, which would make each of the many trials three times as slow.
        start = PostProcessing().replace(**fixed | {"combine": "logit"})
        pool = remove_at_random(part, start, trials) if method == "removal" else oof.members
        pool = pool if min(member.seconds for member in pool) <= budget_s else oof.members
        members, weights = _forward(part, pool, start, budget_s, keep_all=method == "removal")
        return fit(part, members, tune_rule(part, members[:_RULE_MEMBERS], weights[:_RULE_MEMBERS], fixed), weights)[0]

    if oof.files.empty:
        members = [member for member, seconds in zip(cheapest, _costs(cheapest)) if seconds <= budget_s]
        blend, curve = Blend.of(oof.competition, members, untuned), []
    else:
        blend = make_blend(oof)
        prefixes = [fit(oof, blend.members[: len(s.weights)], blend.rule, s.weights) for s in blend.stages]
        blend = dataclasses.replace(blend, stages=[prefix.stages[-1] for prefix, _ in prefixes])
        curve = [score for _, score in prefixes]
    minutes = [seconds * minutes_per_second for seconds in _costs(blend.members)]
    report = _oof_score(oof, make_blend, untuned) | {"tuning_scores": curve, "minutes": minutes, "notes": notes}
    return dataclasses.replace(blend, edition=edition, site_species=oof.site_species, report=report)


def _costs(members: Sequence[Member]) -> list[float]:
    """One core's seconds per minute of audio, for the first 1, 2, ... members."""
    return list(itertools.accumulate(member.seconds for member in members))


def _oof_score(oof: OutOfFold, make_blend: Callable[[OutOfFold], Blend], untuned: PostProcessing) -> dict[str, Any]:
    if len(oof.files) == 1:  # it has no halves, but can judge a blend that was not tuned on it
        score = oof.score(oof.answer(Blend.of(oof.competition, oof.members, untuned)))
        how = "by the untuned blend of all members"
    else:
        score, how = score_by_halves(oof, cross_fit(oof, make_blend)), "each half scored by a search on the other"
    score_or_none = None if math.isnan(score) else score
    return {"score": score_or_none, "metric": METRICS[oof.metric].label, "scored_on": f"{oof}, {how}"}


def _forward(
    oof: OutOfFold, pool: Sequence[Member], rule: PostProcessing, budget_s: float, keep_all: bool
) -> tuple[list[Member], list[float]]:
    """Start with the best single member, and add one at a time. With `keep_all`, only order them."""
    singles = {member: fit(oof, [member], rule) for member in pool if member.seconds <= budget_s}
    first = max(singles, key=lambda member: (singles[member][1], -member.seconds))
    members, weights, stage, best = [first], [1.0], singles[first][0].stages[0], singles[first][1]
    # What each other member gained per CPU second when it was last tried, or what it lost.
    blended, worth = oof.scores(first, rule), {member: math.inf for member in singles if member is not first}

    def score_with(member: Member, weight: float) -> float:
        trial = stage._replace(weights=[sum(weights), weight])
        return retune(oof, [blended, oof.scores(member, rule)], rule, trial)[1]

    while worth := {member: value for member, value in worth.items() if _costs([*members, member])[-1] <= budget_s}:
        # Gains shrink as the blend grows, so after the first round only the most promising are tried again.
        tried = sorted(worth, key=worth.__getitem__, reverse=True)[: _SHORTLIST if len(members) > 1 else None]
        gains = {member: score_with(member, 1.0) - best for member in tried}
        worth |= {member: gain / member.seconds if gain > 0 else gain for member, gain in gains.items()}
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
