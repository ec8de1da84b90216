"""Tables that compare runs and blends. Whatever is tuned is tuned on one half of the files, and scored on the other."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib.competition.metrics import METRICS, class_auc
from kitlib.competition.reader import Competition
from kitlib.ensemble.heldout import HeldOut, hold_out
from kitlib.ensemble.search import remove_at_random
from kitlib.ensemble.timelines import cpu_seconds
from kitlib.ensemble.tuning import Plan, cross_fit, fit, halves, score_by_halves, starting_rule, steps_to_try
from kitlib.errors import check_choice
from kitlib.inference.run import Run
from kitlib.inference.windows import Rule, Stage
from kitlib.storage import StrPath

_PLAIN = Rule()
_DRAWS = 500
_FEWEST_FILES = 5  # a bootstrap over fewer understates the spread


def _plan_for(order: Sequence[int], rule: Rule = _PLAIN) -> Callable[[HeldOut], Plan]:
    return lambda part: fit(part, order, rule).plan


def _best_member(held: HeldOut) -> Plan:
    singles = [fit(held, [index], _PLAIN) for index in range(len(held.candidates))]
    return max(singles, key=lambda single: single.score).plan


def _values(held: HeldOut, order: Sequence[int], rule: Rule = _PLAIN) -> np.ndarray:
    """An equal blend's answer. Only thresholds need tuning."""
    make_plan = _plan_for(order, rule)
    return cross_fit(held, make_plan) if METRICS[held.metric].decisions else make_plan(held).answer(held)


def _sites(held: HeldOut) -> dict[str, np.ndarray]:
    sites = held.files["site"].to_numpy()[held.file_of]
    return {site: sites == site for site in sorted(set(sites) - {""})}


def run_table(competition: Competition, runs: Sequence[Run], work_dir: StrPath) -> pd.DataFrame:
    """A row per run: what differs in its recipe, its cost, and its macro AUC on the files that it may be scored on."""
    recipes = pd.DataFrame([{name: str(value) for name, value in run.info["recipe"].items()} for run in runs])
    differing, rows = recipes.columns[recipes.nunique() > 1], []
    for run in runs:
        row = {"AUC": np.nan} | {name: run.info.get(name) for name in ("fold", "seed", "state", "steps")}
        row |= {name: run.info["recipe"].get(name) for name in differing if name not in row}
        row["training min"] = run.info.get("train_seconds", np.nan) / 60
        row["CPU s per file"] = cpu_seconds(run, Path(work_dir, "timelines")) * competition.edition.test_file_s / 60
        held = hold_out(competition, [run], work_dir).judged_by("macro_auc")
        if len(held.files):
            values = _values(held, [0])
            aucs = pd.Series(class_auc(held.truth, values[held.rows]), competition.classes)
            row |= {"scored on": str(held), "AUC": aucs.mean(), "classes not judged": aucs.isna().sum()}
            row |= {f"AUC {site}": held.score(values, rows) for site, rows in _sites(held).items()}
            row |= aucs.groupby(competition.taxonomy["class_name"]).mean().add_prefix("AUC ").to_dict()
        rows.append(row)
    return pd.DataFrame(rows, index=pd.Index([run.name for run in runs], name="run"))


def step_table(held: HeldOut) -> pd.DataFrame:
    """What each step after the networks gives alone, on the equal blend of all candidates, beside the best member."""
    if not halves(held):
        return pd.DataFrame()
    everyone, decides = range(len(held.candidates)), METRICS[held.metric].decisions
    answers = {"all members": _values(held, everyone)}
    for step in steps_to_try(held) + [{"combine": "vote"}] * decides:
        answers["all members, {}={}".format(*next(iter(step.items())))] = _values(held, everyone, Rule(**step))
    if (start := starting_rule(held, {})) != _PLAIN:
        answers["all members, as the search starts"] = _values(held, everyone, start)
    answers["best member"] = cross_fit(held, _best_member)
    metrics = dict.fromkeys([held.metric, *["pooled_f1"] * decides])
    return pd.DataFrame(
        {METRICS[m].label: {name: score_by_halves(held, v, m) for name, v in answers.items()} for m in metrics}
    )


def paper_table(held: HeldOut, focal: HeldOut, trials: int = 3) -> pd.DataFrame:
    """Table 1 of Schlüter 2021: F-scores of members and ensembles, and who is in which ensemble.

    `focal` is `hold_out(..., focal=True)` for the same runs, and is judged at a probability of 0.5.
    """
    held, focal, everyone = held.judged_by("pooled_f1"), focal.judged_by("pooled_f1"), range(len(held.candidates))
    if not halves(held):
        return pd.DataFrame()

    def removal(rule: Rule, part: HeldOut) -> Plan:
        return fit(part, remove_at_random(part, rule, trials), rule).plan

    ensembles = {"all": _plan_for(everyone)} | {
        f"removal, {pooling} pooling": functools.partial(removal, Rule(pooling=pooling)) for pooling in ("own", "max")
    }
    plans = {held.candidates[index].member.name: _plan_for([index]) for index in everyone}
    plans |= {f"ensemble: {name}": make_plan for name, make_plan in ensembles.items()}
    chosen, rows = {name: make_plan(held).order for name, make_plan in plans.items()}, {}
    for number, (name, make_plan) in enumerate(plans.items()):
        values, at_half = cross_fit(held, make_plan), Plan(chosen[name], Stage([1.0] * len(chosen[name])), _PLAIN)
        row: dict[tuple[str, str], object] = {}
        if held.is_focal:  # these very files chose the ensembles, so only the cross-fitted score is fair
            row["pooled F", "focal"] = held.score(values)
        else:
            row["pooled F", "focal"] = focal.score(at_half.answer(focal)) if len(focal.files) else np.nan
            row |= {("pooled F", site): held.score(values, windows) for site, windows in _sites(held).items()}
            row["pooled F", "all sites"] = held.score(values)
            row["row-wise F1", "all sites"] = held.score(values, metric="row_f1")
        rows[name] = row | {("member of", title): "x" * (number in chosen[f"ensemble: {title}"]) for title in ensembles}
    return pd.DataFrame.from_dict(rows, orient="index")


class Comparison(NamedTuple):
    """The first run's score less the second's, with a 95% interval."""

    difference: float
    low: float
    high: float
    verdict: str

    def __str__(self) -> str:
        return f"{self.verdict} Difference {self.difference:+.3f}, 95% interval {self.low:+.3f} to {self.high:+.3f}."


def compare(competition: Competition, runs: Sequence[Run], first: str, second: str, work_dir: StrPath) -> Comparison:
    """Compare two runs by name, with a paired bootstrap over the files that neither has seen."""
    by_name = {run.name: run for run in runs}
    for name in (first, second):
        check_choice("run", name, by_name)
    return bootstrap(hold_out(competition, [by_name[first], by_name[second]], work_dir, join_folds=False))


def bootstrap(held: HeldOut) -> Comparison:
    """Compare the two candidates of `held`."""
    if len(held.candidates) < 2 or len(held.files) < _FEWEST_FILES:
        return Comparison(np.nan, np.nan, np.nan, f"We cannot tell: fewer than {_FEWEST_FILES} files can score both.")
    first, second, rng = _values(held, [0]), _values(held, [1]), np.random.default_rng(0)
    by_file = [np.flatnonzero(held.file_of == file) for file in range(len(held.files))]
    draws = rng.choice(len(by_file), (_DRAWS, len(by_file)))
    samples = (np.concatenate([by_file[file] for file in draw]) for draw in draws)
    low, high = np.nanpercentile([held.score(first, rows) - held.score(second, rows) for rows in samples], [2.5, 97.5])
    winner = held.candidates[int(high < 0)].member.name
    verdict = f"{winner} is better" if low > 0 or high < 0 else "We cannot tell which is better"
    return Comparison(
        held.score(first) - held.score(second), low, high, f"{verdict}, by {METRICS[held.metric].label} on {held}."
    )
