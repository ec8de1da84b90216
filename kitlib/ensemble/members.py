"""From runs to members: which belong together, and what they ship and cost."""

from collections import defaultdict
from collections.abc import Sequence

from kitlib.base.errors import KitError, check_choice, listing
from kitlib.competition.reader import Competition
from kitlib.ensemble.scales import logit_spreads
from kitlib.files.storage import StrPath
from kitlib.inference.blend import Blend, Member
from kitlib.inference.run import Run, runs_by_digest
from kitlib.scoring.stored import cpu_seconds

Groups = dict[str, list[Run]]  # by a member's name: its folds, and its refit
_WHOLE_COPY = 0.98  # of the variance of a teacher's logits


def join_folds(runs: Sequence[Run]) -> Groups:
    """Runs are one member if they were given one `member`, or else if they differ in their fold alone."""
    alike = defaultdict[tuple, list[Run]](list)
    groups = Groups()
    for run in runs:
        alike[run.info["member"], run.info["member"] or run.info["family"]].append(run)
    for (name, _), related in alike.items():
        by_fold = {run.info["fold"]: run for run in reversed(related)}
        repeats = [run for run in related if run not in by_fold.values()]
        if repeats and name:
            twins = [run.name for run in related if run.info["fold"] == repeats[0].info["fold"]]
            raise KitError(
                f"The member {name!r} has one fold twice: {listing(twins)}. Give one of them another `member`."
            )
        if repeats and any(run.info["split"] == "0.1.0" for run in related):
            repeats = related  # a family of 0.1.0 does not tell data or teachers apart, so any may belong together
        if joined := [run for run in related if run not in repeats]:
            first, *others = shipped(joined)
            title = f"{first.name} +{len(others)} folds" if others else first.name
            groups[name or title] = joined
        groups |= {run.name: [run] for run in repeats}
    return groups


def named_groups(runs: Sequence[Run], wanted: Sequence[str] | Blend) -> Groups:
    """The members of a blend, or those that are named. A fold's name means that run alone, and a refit's its member."""
    groups = join_folds(runs)
    with_folds = {run: related if run.is_refit else [run] for related in groups.values() for run in related}
    if not isinstance(wanted, Blend):
        known = {run.name: related for run, related in with_folds.items()} | groups
        for name in wanted:
            check_choice("run or member", str(name), known)
        return {str(name): known[str(name)] for name in wanted}
    return {
        member.name: list(dict.fromkeys(run for one in runs_by_digest(member.runs, runs) for run in with_folds[one]))
        for member in wanted.members
    }


def is_in_a_probe(run: Run, groups: Groups) -> bool:
    """Whether a member with folds is a probe that holds all of this outside model's head.

    It has weighed that head already. Its folds lack some of its few labels, so a search would add more of it, and lose.
    """
    return any(
        run.info["state"] == "imported"
        and probe.info["teacher_digests"] == [run.digest]
        and set(run.spec.classes) <= set(probe.spec.classes)
        and any((row.get("teacher_r2") or 0) >= _WHOLE_COPY for row in probe.info["history"])
        for folds in groups.values()
        for probe in folds
        if not probe.is_refit
    )


def far_enough(runs: list[Run], notes: list[str]) -> list[Run]:
    """A member's runs, without those that would weaken it.

    Those are stopped folds beside a finished one, and any run that has come less than half as far as a fold.
    """
    folds = [run for run in runs if not run.is_refit]
    furthest = max(map(_progress, folds), default=0)
    behind = [run for run in runs if _progress(run) < furthest / 2]
    if any(run.info["state"] == "finished" and _progress(run) > 0.5 for run in folds):
        behind += [run for run in folds if run.info["state"] == "stopped" and run not in behind]
    notes += [
        f"{run.name} is left out: after {run.info['steps']:,} steps, it is behind its other folds." for run in behind
    ]
    return [run for run in runs if run not in behind]


def _progress(run: Run) -> float:
    """The share of its steps that a run has taken. One that has no fixed number is whole once it is finished."""
    recipe = run.info["recipe"]
    if recipe.get("schedule") == "cosine" and recipe["steps"]:
        return run.info["steps"] / recipe["steps"]
    return 0.0 if run.info["state"] == "stopped" else 1.0


def shipped(runs: list[Run]) -> list[Run]:
    """Its finished refit if it has one, or else its folds."""
    folds = [run for run in runs if not run.is_refit]
    return [run for run in runs if run.is_refit and run.info["state"] == "finished"] or folds or runs


def make_members(competition: Competition, groups: Groups, scored: Groups, work_dir: StrPath) -> dict[str, Member]:
    spreads = logit_spreads(competition, {name: shipped(related)[0] for name, related in groups.items()}, work_dir)
    members = {}
    for name, related in groups.items():
        passes = {run.spec.sha256[:12]: cpu_seconds(run, work_dir) for run in shipped(related)}
        folds = [run for run in scored.get(name, []) if not run.is_refit]
        ships, scored_by = ({run.name: run.digest for run in some} for some in (shipped(related), folds))
        known = [code for code in competition.classes if any(code in run.spec.classes for run in shipped(related))]
        members[name] = Member(name, ships, sum(passes.values()), scored_by, spreads.get(name, 1.0), passes, known)
    return members
