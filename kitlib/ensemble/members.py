"""From runs to members: which belong together, what they ship and cost, and the scale of their logits."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kitlib.base.errors import KitError, check_choice, listing
from kitlib.competition.folds import seeded_sample
from kitlib.competition.reader import Competition
from kitlib.files import audio
from kitlib.files.storage import StrPath
from kitlib.inference.blend import Blend, Member
from kitlib.inference.postprocessing import PostProcessing
from kitlib.inference.run import Run, runs_by_digest
from kitlib.inference.stored import cpu_seconds, stored_timelines

Groups = dict[str, list[Run]]  # by a member's name: its folds, and its refit
_SPREAD_FILES, _SPREAD_WINDOWS = 32, 2


def join_folds(runs: Sequence[Run]) -> Groups:
    """Runs are one member if they were given one `member`, or else if they differ in their fold alone."""
    alike, groups = defaultdict[tuple, list[Run]](list), Groups()
    for run in runs:
        alike[run.info.get("member"), run.info.get("member") or run.info["family"]].append(run)
    for (name, _), own in alike.items():
        by_fold = {run.info["fold"]: run for run in reversed(own)}
        repeats = [run for run in own if run not in by_fold.values()]
        if repeats and name:
            twins = [run.name for run in own if run.info["fold"] == repeats[0].info["fold"]]
            raise KitError(
                f"The member {name!r} has one fold twice: {listing(twins)}. Give one of them another `member`."
            )
        if repeats and any("minutes" not in run.info for run in own):
            repeats = own  # a family of 0.1.0 does not tell data or teachers apart, so any may belong together
        if joined := [run for run in own if run not in repeats]:
            first, *others = shipped(joined)
            groups[name or first.name + f" +{len(others)} folds" * bool(others)] = joined
        groups |= {run.name: [run] for run in repeats}
    return groups


def named_groups(runs: Sequence[Run], wanted: Sequence[str] | Blend) -> Groups:
    """The members of a blend, or those that are named. A fold's name means that run alone, and a refit's its member."""
    groups = join_folds(runs)
    with_folds = {run: own if run.is_refit else [run] for own in groups.values() for run in own}
    if not isinstance(wanted, Blend):
        known = {run.name: own for run, own in with_folds.items()} | groups
        for name in wanted:
            check_choice("run or member", str(name), known)
        return {str(name): known[str(name)] for name in wanted}
    return {
        member.name: list(dict.fromkeys(run for own in runs_by_digest(member.runs, runs) for run in with_folds[own]))
        for member in wanted.members
    }


def shipped(runs: list[Run]) -> list[Run]:
    """Its finished refit if it has one, or else its folds."""
    folds = [run for run in runs if not run.is_refit]
    return [run for run in runs if run.is_refit and run.info["state"] == "finished"] or folds or runs


def make_members(competition: Competition, groups: Groups, scored: Groups, work_dir: StrPath) -> dict[str, Member]:
    spreads = _spreads(competition, {name: shipped(own)[0] for name, own in groups.items()}, work_dir)
    members = {}
    for name, own in groups.items():
        passes = {run.spec.sha256[:12]: cpu_seconds(run, work_dir) for run in shipped(own)}
        folds = [run for run in scored.get(name, []) if not run.is_refit]
        ships, scored_by = ({run.name: run.digest for run in some} for some in (shipped(own), folds))
        members[name] = Member(name, ships, sum(passes.values()), scored_by, spreads.get(name, 1.0), passes)
    return members


def _spreads(competition: Competition, runs: dict[str, Run], work_dir: StrPath) -> dict[str, float]:
    """How much each run's logits vary over the first windows of some soundscapes. No label is looked at.

    Networks that were trained with one loss are calibrated alike, and are averaged as they are.
    """
    kinds = {
        run.digest if run.spec.output else run.info["custom"].get("loss", run.info["recipe"]["loss"])
        for run in runs.values()
    }
    if len(kinds) < 2:
        return {}
    window_s = competition.edition.window_s
    files = competition.soundscapes if len(competition.soundscapes) > 3 else competition.recordings
    wanted = dict.fromkeys(seeded_sample(files, _SPREAD_FILES)["path"], list(runs.values()))

    def opening(path: str) -> tuple:
        return "opening", lambda: audio.read_excerpt(path, 0, _SPREAD_WINDOWS * window_s)

    found, spreads = [lines for _, lines in stored_timelines(wanted, work_dir, window_s, opening)], {}
    for name, run in runs.items() if found else ():
        logits = np.concatenate([PostProcessing().logits(lines[run].condensed(window_s)) for lines in found])
        spreads[name] = round(float(logits[:, : len(run.spec.classes)].std(axis=0).mean()), 4)
    return spreads if all(spreads.values()) else {}
