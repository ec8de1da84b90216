"""Choosing members: by score per CPU second under the time limit, or by the random removal of Schlüter 2021."""

import dataclasses
import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, check_choice, listing
from kitlib.base.settings import Positive, checked
from kitlib.competition.metrics import OwnMetric
from kitlib.ensemble.oof import OutOfFold
from kitlib.ensemble.tuning import (
    calibrate,
    class_skill,
    cross_fit,
    fit,
    is_chance,
    retune,
    score_by_halves,
    smallest_gain,
    starting_rule,
    tune_rule,
    tune_thresholds,
)
from kitlib.inference.blend import Blend, Member
from kitlib.inference.postprocessing import FOR_RANKING, PostProcessing, Scores, Stage, average
from kitlib.submit.own_step import OwnStep, apply_step, from_source, source_of

# Kaggle's four logical cores are two physical ones, and its hosts vary: plan for 80% of the limit on those.
KAGGLE_CORES = 2
PLANNED_SHARE = 0.8
_SHORTLIST = 4
_COVERING_WEIGHT = 0.01  # of a member that is there for the classes that no other knows
_FAR_BELOW = 0.5  # a member with less than this share of the others' AUC above chance is weak
_OUTSIDE_SKILL = 0.45  # what a member that cannot be scored is taken to have above chance
_RULE_MEMBERS = 6  # the post-processing is tuned on the first few

Weights = dict[Member, float]  # in the members' order


def search(
    oof: OutOfFold,
    time_limit_minutes: float | None = None,
    method: str = "forward",
    trials: int = 3,
    rule: dict | None = None,
    weights: Mapping[str, float] | None = None,
    postprocess: OwnStep | str | None = None,
    metric: OwnMetric | None = None,
) -> Blend:
    """The best blend that fits the time limit (the edition's unless given), ordered so that every prefix is good.

    Parameters
    ----------
    oof : from `predict_oof`.
    method : "forward" adds the member with the most gain per CPU second; "removal" is the paper's, over `trials`.
    rule : post-processing settings to fix. The others are tuned.
    weights : by name, for exactly the members of `oof`, in place of choosing among them. See `predict_oof`'s `members`.
    postprocess : a last step of your own, or its source: from a table like `out_of_fold`'s to a new one.
    metric : `function(truth, scores)` of two (windows, classes) arrays, in place of the edition's. Higher is better.

    The report's `score` is that of this whole procedure, run on one half of the files and scored on the other.
    A lone file scores the untuned blend.
    """
    check_choice("search method", method, ("forward", "removal"))
    if metric and not callable(metric):
        raise KitError(f"metric must be a function(truth, scores), not {metric!r}. The kit's own are set in `edition`.")
    oof = oof.judged_by(metric)
    edition = oof.competition.edition.within(time_limit_minutes)
    limit = edition.time_limit_minutes
    notes = list(oof.notes)
    fixed = rule or {}
    untuned = starting_rule(oof, fixed)
    minutes_per_second = edition.test_files * edition.test_file_s / 60 / 60 / KAGGLE_CORES  # for the hidden set
    everyone = [*oof.members, *oof.unscored]
    source = source_of(postprocess) if postprocess else ""
    by_hand = {
        str(name): checked(f"The weight of {name}", weight, Positive) for name, weight in (weights or {}).items()
    }
    if by_hand and set(by_hand) != {member.name for member in everyone}:
        raise KitError(f"`weights` must name exactly the members: {listing(member.name for member in everyone)}.")
    least = (
        _cost(everyone) if by_hand else min(member.seconds for member in oof.members or everyone)
    ) * minutes_per_second
    if least > PLANNED_SHARE * limit:
        kept = "These members need" if by_hand else "No member fits. The cheapest is kept, and needs"
        notes.append(f"{kept} {least:.1f} min of the {limit:g} that there are.")
    budget_s = max(PLANNED_SHARE * limit, least * (1 + 1e-9)) / minutes_per_second

    def make_blend(part: OutOfFold) -> Blend:
        # Without the scaling of files, which would make each of the many trials three times as slow.
        start = untuned.without(*FOR_RANKING).replace(**fixed).without("combine")
        if by_hand:
            chosen = _heaviest_first(oof.members, by_hand)
        else:
            chosen = _cover_classes(part, _choose(part, start, budget_s, method, trials), start, budget_s)
        members = list(chosen)
        shares = list(chosen.values())
        return fit(part, members, tune_rule(part, members[:_RULE_MEMBERS], shares[:_RULE_MEMBERS], fixed), shares)[0]

    tuned = make_blend(oof) if oof.members else Blend.of(oof.competition, [], untuned)
    scored = dict(zip(tuned.members, tuned.stages[-1].weights)) if oof.members else {}
    if by_hand:
        chosen = _heaviest_first(everyone, by_hand)
    elif (share := _share_beside_unscored(oof, tuned, budget_s)) < _FAR_BELOW:
        chosen = _with_unscored({}, oof.unscored, 1, budget_s)
        for member in scored:
            _add_if_it_fits(chosen, member, _COVERING_WEIGHT, budget_s)
        notes.append(
            f"The members that could be scored ({listing(member.name for member in scored)}) are weak, "
            f"with an AUC of {0.5 + share * _OUTSIDE_SKILL:.2f}. "
            "They count only for classes that no other knows, and nothing is tuned on them."
        )
        tuned = Blend.of(oof.competition, [], untuned)
    else:
        chosen = _with_unscored(scored, oof.unscored, share, budget_s)

    members = _most_classes_first(oof, chosen)
    stages, scores = zip(*(_stage(oof, tuned, members[: count + 1], chosen) for count in range(len(members))))
    blend = dataclasses.replace(tuned, members=members, stages=list(stages), candidates=[] if by_hand else everyone)
    report: dict[str, Any] = {"score": None, "metric": oof.measure().label, "notes": notes}
    report["tuning_scores"] = list(itertools.takewhile(lambda score: score is not None, scores))
    report["group_by"] = "" if oof.is_focal else oof.group_by
    report["minutes"] = [_cost(members[: count + 1]) * minutes_per_second for count in range(len(members))]
    if tuned.members:
        blend = dataclasses.replace(blend, calibration=calibrate(oof, tuned))
        report |= _oof_score(oof, blend, make_blend, untuned, by_hand, source, notes)
        if callable(oof.metric) and report["score"] is None and oof.truth.any():
            raise KitError(f"{report['metric']} gives NaN on {oof}. It must skip the classes that have no positives.")
    return dataclasses.replace(
        blend,
        edition=edition,
        report=report,
        site_species=oof.site_species,
        call_rates=oof.call_rates,
        postprocess=source,
    )


def _cost(members: Iterable[Member]) -> float:
    """One core's seconds per minute of audio. An ONNX file that several of them read counts once."""
    passes = ChainMap(*(member.passes or {member.name: member.seconds} for member in members))
    return sum(passes.values())


def _add_if_it_fits(chosen: Weights, member: Member, weight: float, budget_s: float) -> None:
    if _cost([*chosen, member]) <= budget_s:
        chosen[member] = weight


def _heaviest_first(members: Sequence[Member], by_hand: dict[str, float]) -> Weights:
    return {member: by_hand[member.name] for member in sorted(members, key=lambda member: -by_hand[member.name])}


def _share_beside_unscored(oof: OutOfFold, tuned: Blend, budget_s: float) -> float:
    """The scored members' AUC above chance, as a share of what an outside model may be expected to have."""
    if not tuned.members or not _with_unscored({}, oof.unscored, 1, budget_s):
        return 1
    blended = average([oof.scores(member, tuned.rule) for member in tuned.members], tuned.stages[-1].weights)
    skill = pd.Series(class_skill(oof, blended)).mean()
    return 1 if np.isnan(skill) else min(1, float(skill) / _OUTSIDE_SKILL)


def _with_unscored(scored: Weights, unscored: Sequence[Member], share: float, budget_s: float) -> Weights:
    """Add those that fit. Together they count as much as the scored members, or more if their `share` is below 1."""
    chosen = dict(scored)
    for member in sorted(unscored, key=lambda member: member.seconds):
        _add_if_it_fits(chosen, member, 1.0, budget_s)
    added = [member for member in chosen if member not in scored]
    if scored:
        chosen |= {member: round(sum(scored.values()) / share**2 / len(added), 2) for member in added}
    return chosen


def _known_classes(oof: OutOfFold, member: Member) -> set[str]:
    return set(member.classes) & set(oof.competition.scored_classes)


def _most_classes_first(oof: OutOfFold, chosen: Weights) -> list[Member]:
    """Order members so that each prefix knows as many classes as it can. Equals keep their order.

    The deadline drops members from the end, and must not be left with a specialist alone. Nor with a weak member alone,
    so the classes of one that hardly counts are worth half.
    """
    new = {member: _known_classes(oof, member) for member in chosen}
    order = []
    while new:
        member = max(new, key=lambda member: len(new[member]) * (1 if chosen[member] > _COVERING_WEIGHT else 0.5))
        order.append(member)
        covered = new.pop(member)
        new = {other: classes - covered for other, classes in new.items()}
    return order


def _stage(oof: OutOfFold, tuned: Blend, prefix: list[Member], chosen: Weights) -> tuple[Stage, float | None]:
    """How to blend these members, and their score. Only those of `tuned` give it, and tune the thresholds."""
    weights = [chosen[member] for member in prefix]
    scored = [member for member in prefix if member in tuned.members]
    if not scored:
        return Stage(weights), None
    blend, score = fit(oof, scored, tuned.rule, [chosen[member] for member in scored])
    return blend.stages[-1]._replace(weights=weights), score if scored == prefix else None


def _oof_score(
    oof: OutOfFold,
    blend: Blend,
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
        how = "with the blend tuned on each half of them and scored on the other"
    if source:
        notes.append(f"That is with your postprocess. Without it: {judge(values):.3f}.")
        scored = [member for member in blend.members if member in oof.timelines]
        alone = {member.name: blend.answer([oof.scores(member, blend.rule)]) for member in scored}
        changed = apply_step(from_source(source), oof.table(values), oof.competition.classes, alone)
        values = changed > 0.5 if oof.decides else changed
    return {"score": None if math.isnan(score := judge(values)) else score, "scored_on": f"{oof}, {how}"}


def _cover_classes(oof: OutOfFold, chosen: Weights, rule: PostProcessing, budget_s: float) -> Weights:
    """Add whoever knows a class that these do not, even if no file has it. It hardly counts for the others."""
    useful = _above_chance(oof, oof.members, rule)
    for member in sorted(oof.members, key=lambda member: (member not in useful, member.seconds)):
        if _known_classes(oof, member).difference(*(other.classes for other in chosen)):
            _add_if_it_fits(chosen, member, _COVERING_WEIGHT, budget_s)
    return chosen


def _above_chance(oof: OutOfFold, members: Sequence[Member], rule: PostProcessing) -> list[Member]:
    if callable(oof.metric):  # it may value what the AUC does not show
        return list(members)
    return [member for member in members if not is_chance(oof, class_skill(oof, oof.scores(member, rule)))]


def _choose(oof: OutOfFold, rule: PostProcessing, budget_s: float, method: str, trials: int) -> Weights:
    """Choose among the members that fit the time. One that guesses is chosen only if all do."""
    pool = remove_at_random(oof, rule, trials) if method == "removal" else oof.members
    pool = pool if min(member.seconds for member in pool) <= budget_s else oof.members
    pool = [member for member in pool if member.seconds <= budget_s]
    return _forward(oof, _above_chance(oof, pool, rule) or pool, rule, budget_s, method == "removal")


def _only_dilutes(oof: OutOfFold, added: Scores, before: Scores, after: Scores) -> bool:
    """Whether a member is far below the blend on the classes that both know, and does not visibly raise their AUC.

    It would drag the probabilities towards its own, which a metric of the order does not show.
    """
    skill = class_skill(oof, before)
    is_weak = np.nansum(class_skill(oof, added) - _FAR_BELOW * skill) < 0
    return bool(is_weak and pd.Series(class_skill(oof, after) - skill).mean() < smallest_gain(oof))


def _forward(oof: OutOfFold, pool: Sequence[Member], rule: PostProcessing, budget_s: float, keep_all: bool) -> Weights:
    """Start with the best single member, and add one at a time. With `keep_all`, only order them."""
    singles = {member: fit(oof, [member], rule) for member in pool}
    first = max(singles, key=lambda member: (singles[member][1], -member.seconds))
    chosen = {first: 1.0}
    blend, best = singles[first]
    stage = blend.stages[0]
    blended = oof.scores(first, rule)
    # What each other member gained per CPU second when it was last tried, or what it lost.
    worth = {member: math.inf for member in singles if member is not first}

    def extra_seconds(member: Member) -> float:
        return max(1e-3, _cost([*chosen, member]) - _cost(chosen))

    def gain_with(member: Member, weight: float) -> float:
        trial = stage._replace(weights=[sum(chosen.values()), weight])
        return retune(oof, [blended, oof.scores(member, rule)], rule, trial)[1] - best

    while worth := {member: value for member, value in worth.items() if _cost([*chosen, member]) <= budget_s}:
        # Gains shrink as the blend grows, so after the first round only the most promising are tried again.
        tried = sorted(worth, key=worth.__getitem__, reverse=True)[: _SHORTLIST if len(chosen) > 1 else None]
        gains = {member: gain_with(member, 1.0) for member in tried}
        worth |= {member: gain / extra_seconds(member) if gain > 0 else gain for member, gain in gains.items()}
        added = max(tried, key=worth.__getitem__)
        del worth[added]
        weight = 1.0
        if not keep_all:
            lighter = gain_with(added, 0.5)
            weight = 0.5 if lighter > gains[added] + smallest_gain(oof) / 2 else 1.0
            # A member that does no visible harm stays: averaging tends to pay on new data.
            if max(gains[added], lighter) < -smallest_gain(oof):
                break
        with_added = average([blended, oof.scores(added, rule)], [sum(chosen.values()), weight])
        pays = callable(oof.metric) and gains[added] > smallest_gain(oof)
        if keep_all or pays or not _only_dilutes(oof, oof.scores(added, rule), blended, with_added):
            blended = with_added
            chosen[added] = weight
            stage, score = tune_thresholds(oof, [blended], rule, [1.0])
            best = max(best, score)
    return chosen


def remove_at_random(oof: OutOfFold, rule: PostProcessing, trials: int = 3) -> list[Member]:
    """Schlüter's search: from all members, drop random ones while that improves the score. The best of `trials`."""
    rng, outcomes = np.random.default_rng(0), []
    blend, start = fit(oof, oof.members, rule)
    for _ in range(max(1, trials)):
        kept = oof.members
        stage = blend.stages[-1]
        best = start
        improved = True
        while improved:
            improved = False
            for member in [kept[index] for index in rng.permutation(len(kept))]:
                if rest := [other for other in kept if other is not member]:
                    scores = [oof.scores(other, rule) for other in rest]
                    trial, score = retune(oof, scores, rule, stage._replace(weights=[1.0] * len(rest)))
                    if score > best:
                        kept = rest
                        stage = trial
                        best = score
                        improved = True
        outcomes.append((best, kept))
    return max(outcomes, key=lambda outcome: outcome[0])[1]
