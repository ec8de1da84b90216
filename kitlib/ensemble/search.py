"""Choosing members: by score per CPU second under the time limit, or by the random removal of Schlüter 2021."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from kitlib.competition.metrics import METRICS
from kitlib.ensemble.heldout import HeldOut
from kitlib.ensemble.tuning import (
    Plan,
    cross_score,
    fit,
    retune,
    smallest_gain,
    starting_rule,
    tune_rule,
    tune_thresholds,
    untuned_plan,
)
from kitlib.errors import check_choice
from kitlib.inference.blend import Blend
from kitlib.inference.windows import Rule, average

# Kaggle's four logical cores are two physical ones, and its hosts vary: plan for 80% of the limit on those.
KAGGLE_CORES, PLANNED_SHARE = 2, 0.8
_SHORTLIST = 4
_RULE_MEMBERS = 6  # the steps after the networks are tuned on the first few


def search(
    held: HeldOut,
    time_limit_minutes: float | None = None,
    method: str = "forward",
    trials: int = 3,
    rule: dict | None = None,
) -> Blend:
    """The best blend that fits the time limit (the edition's unless given), ordered so that every prefix is good.

    Parameters
    ----------
    method : "forward" adds the member with the most gain per CPU second; "removal" is the paper's, over `trials`.
    rule : settings of `Rule` to fix. The others are tuned.

    The report's `score` is that of this whole procedure, run on one half of the files and scored on the other.
    A lone file scores the untuned blend.
    """
    check_choice("search method", method, ("forward", "removal"))
    competition, notes = held.competition, list(held.notes)
    edition = competition.edition.within(time_limit_minutes)  # the offline run keeps to it too
    fixed = (rule or {}) | ({} if METRICS[held.metric].decisions else {"two_level": False})
    untuned, limit = starting_rule(held, fixed), edition.time_limit_minutes
    # Minutes that each candidate needs for the hidden set.
    audio_minutes = edition.test_files * edition.test_file_s / 60
    costs = np.array([candidate.member.seconds for candidate in held.candidates]) * audio_minutes / 60 / KAGGLE_CORES
    if costs.min() > PLANNED_SHARE * limit:
        notes.append(f"No member fits into {limit:g} min. The cheapest, which needs {costs.min():.1f} min, is kept.")
    budget = max(PLANNED_SHARE * limit, costs.min())

    def make_plan(part: HeldOut) -> Plan:
        # Without the scaling of files, which would make each of the many trials three times as slow.
        start, everyone = Rule().replace(**fixed | {"combine": "logit"}), range(len(costs))
        pool = remove_at_random(part, start, trials) if method == "removal" else everyone
        pool = pool if costs[list(pool)].min() <= budget else everyone
        order, weights = _forward(part, pool, start, costs, budget, keep_all=method == "removal")
        return fit(part, order, tune_rule(part, order[:_RULE_MEMBERS], weights[:_RULE_MEMBERS], fixed), weights).plan

    if held.files.empty:
        cheapest = costs.argsort(kind="stable")
        order = cheapest[costs[cheapest].cumsum() <= budget].tolist()
        plans, curve = [untuned_plan(order[:count], untuned) for count in range(1, len(order) + 1)], []
    else:
        order, stage, tuned = make_plan(held)
        prefixes = [fit(held, order[:count], tuned, stage.weights[:count]) for count in range(1, len(order) + 1)]
        plans, curve = [plan for plan, _ in prefixes], [score for _, score in prefixes]
    report = _held_out_score(held, make_plan, untuned)
    report |= {"tuning_scores": curve, "minutes": costs[order].cumsum().tolist(), "notes": notes}
    members, stages = [held.candidates[index].member for index in order], [plan.stage for plan in plans]
    classes = competition.classes, competition.scored_classes
    return Blend(edition, *classes, members, stages, plans[-1].rule, held.site_species, report)


def _held_out_score(held: HeldOut, make_plan: Callable[[HeldOut], Plan], untuned: Rule) -> dict[str, Any]:
    if len(held.files) == 1:  # it has no halves, but can judge a blend that was not tuned on it
        score = held.score(untuned_plan(range(len(held.candidates)), untuned).answer(held))
        how = "by the untuned blend of all members"
    else:
        score, how = cross_score(held, make_plan), "each half scored by a search on the other"
    score_or_none = None if math.isnan(score) else score
    return {"score": score_or_none, "metric": METRICS[held.metric].label, "scored_on": f"{held}, {how}"}


def _forward(
    held: HeldOut, pool: Sequence[int], rule: Rule, costs: np.ndarray, budget: float, keep_all: bool
) -> tuple[list[int], list[float]]:
    """Start with the best single member, and add one at a time. With `keep_all`, only order them."""
    singles = {index: fit(held, [index], rule) for index in pool if costs[index] <= budget}
    first = max(singles, key=lambda index: (singles[index].score, -costs[index]))
    order, weights, stage, best = [first], [1.0], singles[first].plan.stage, singles[first].score
    # What each other candidate gained per CPU minute when it was last tried, or what it lost.
    blended, worth = held.scores(first, rule), {index: math.inf for index in singles if index != first}

    def score_with(index: int, weight: float) -> float:
        trial = stage._replace(weights=[sum(weights), weight])
        return retune(held, [blended, held.scores(index, rule)], rule, trial)[1]

    while worth := {index: value for index, value in worth.items() if costs[[*order, index]].sum() <= budget}:
        # Gains shrink as the blend grows, so after the first round only the most promising are tried again.
        tried = sorted(worth, key=worth.__getitem__, reverse=True)[: _SHORTLIST if len(order) > 1 else None]
        gains = {index: score_with(index, 1.0) - best for index in tried}
        worth |= {index: gain / costs[index] if gain > 0 else gain for index, gain in gains.items()}
        chosen, weight = max(tried, key=worth.__getitem__), 1.0
        if not keep_all:
            lighter = score_with(chosen, 0.5) - best
            weight = 0.5 if lighter > gains[chosen] + smallest_gain(held) / 2 else 1.0
            # A member that does no visible harm stays: averaging tends to pay on new data.
            if max(gains[chosen], lighter) < -smallest_gain(held):
                break
        blended = average([blended, held.scores(chosen, rule)], [sum(weights), weight])
        order, weights = [*order, chosen], [*weights, weight]
        stage, score = tune_thresholds(held, [blended], rule, [1.0])
        best = max(best, score)
        del worth[chosen]
    return order, weights


def remove_at_random(held: HeldOut, rule: Rule, trials: int = 3) -> list[int]:
    """Schlüter's search: from all members, drop random ones while that improves the score. The best of `trials`."""
    rng, everyone, outcomes = np.random.default_rng(0), list(range(len(held.candidates))), []
    plan, start = fit(held, everyone, rule)
    for _ in range(max(1, trials)):
        kept, stage, best, improved = everyone, plan.stage, start, True
        while improved:
            improved = False
            for index in rng.permutation(kept):
                if rest := [other for other in kept if other != index]:
                    members = [held.scores(other, rule) for other in rest]
                    trial, score = retune(held, members, rule, stage._replace(weights=[1.0] * len(rest)))
                    if score > best:
                        kept, stage, best, improved = rest, trial, score, True
        outcomes.append((best, kept))
    return max(outcomes)[1]


def headline(blend: Blend) -> str:
    """A blend's held-out score in a sentence, with the search's notes."""
    report = blend.report
    text = "No held-out score: that takes a labelled file that no run has heard."
    if report["score"] is not None:
        text = "Held-out {metric} {score:.3f} on {scored_on}.".format(**report)
    return "\n- ".join([text, *report["notes"]])


def member_table(blend: Blend) -> pd.DataFrame:
    """A row per member, in order: its weight, and the time and thresholds of the blend that ends with it."""
    table = pd.DataFrame({"weight": blend.stages[-1].weights, "CPU minutes so far": blend.report["minutes"]})
    if blend.edition.wants_decisions:
        table[["window threshold", "species threshold"]] = expit([stage[1:] for stage in blend.stages])
    return table.set_axis(pd.Index([member.name for member in blend.members], name="member"))
