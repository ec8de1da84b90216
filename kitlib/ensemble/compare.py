"""Tables that compare runs and blends. Whatever is tuned is tuned on one half of the files, and scored on the other."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from kitlib.base.errors import check_choice
from kitlib.competition.metrics import METRICS, OwnMetric, class_auc, cmap
from kitlib.competition.reader import Competition
from kitlib.ensemble.oof import OutOfFold, predict_oof
from kitlib.ensemble.search import remove_at_random
from kitlib.ensemble.tuning import cross_fit, fit, halves, score_by_halves, starting_rule, steps_to_try
from kitlib.files.storage import StrPath
from kitlib.inference.blend import Blend, Member
from kitlib.inference.postprocessing import PostProcessing, Stage
from kitlib.inference.run import Run
from kitlib.recipes import Recipe, nearest_recipe
from kitlib.scoring.stored import cpu_seconds

_PLAIN = PostProcessing()
_DRAWS = 500
_MOST_SITES = 4  # where more are labelled, the run table has no column for each
_FEWEST_FILES = 5  # a bootstrap over fewer understates the spread


def _blend_of(members: Sequence[Member], rule: PostProcessing = _PLAIN) -> Callable[[OutOfFold], Blend]:
    return lambda part: fit(part, members, rule)[0]


def _best_member(oof: OutOfFold) -> Blend:
    return max((fit(oof, [member], _PLAIN) for member in oof.members), key=lambda single: single[1])[0]


def _values(oof: OutOfFold, members: Sequence[Member], rule: PostProcessing = _PLAIN) -> np.ndarray:
    """An equal blend's answer. Only thresholds need tuning."""
    return (
        cross_fit(oof, _blend_of(members, rule))
        if oof.decides
        else oof.answer(Blend.of(oof.competition, members, rule))
    )


def _sites(oof: OutOfFold) -> dict[str, np.ndarray]:
    sites = oof.files["site"].to_numpy()[oof.file_of]
    return {site: sites == site for site in sorted(set(sites) - {""})}


def run_table(
    competition: Competition, runs: Sequence[Run], work_dir: StrPath, metric: OwnMetric | None = None
) -> pd.DataFrame:
    """A row per run: its macro AUC and cmAP over its classes on unseen files, what sets it apart, and its cost.

    An edition that is not judged by macro AUC adds a column for its metric. A `metric` of your own, as for `search`,
    is the column "own metric" in its place.
    """
    scores = pd.DataFrame([_scores(competition, run, work_dir, metric) for run in runs])
    facts = pd.DataFrame([run.info for run in runs], columns=["fold", "seed", "state", "steps"], dtype=object)
    facts["training min"] = [run.info["train_seconds"] / 60 for run in runs]
    facts["CPU s per file"] = [cpu_seconds(run, work_dir) * competition.edition.test_file_s / 60 for run in runs]
    headline = scores.reindex(columns=["AUC", "cmAP", *_further_metric(competition, metric), "scored on"])
    parts = [headline, _differences(runs), facts, scores.drop(columns=headline.columns, errors="ignore")]
    return pd.concat(parts, axis=1).set_axis(pd.Index([run.name for run in runs], name="run"))


def _further_metric(competition: Competition, metric: OwnMetric | None) -> dict[str, str | OwnMetric]:
    """By the name of its column, what the search goes by, unless that is macro AUC."""
    if metric:
        return {"own metric": metric}
    name = competition.edition.metric
    return {} if name == "macro_auc" else {METRICS[name].label: name}


def _scores(competition: Competition, run: Run, work_dir: StrPath, metric: OwnMetric | None) -> dict[str, object]:
    if set(run.spec.classes).isdisjoint(competition.classes):
        return {"scored on": "nothing: it has other classes"}
    oof = predict_oof(competition, [run], work_dir).judged_by("macro_auc").for_classes(run.spec.classes)
    if oof.files.empty:
        return {}
    values = _values(oof, oof.members)
    aucs = pd.Series(class_auc(oof.truth, values[oof.rows]), competition.classes)
    row = {"AUC": aucs.mean(), "scored on": str(oof), "classes not judged": aucs.isna().sum()}
    row["cmAP"] = cmap(oof.truth, values[oof.rows])
    for column, further in _further_metric(competition, metric).items():
        judged = oof.judged_by(further)
        if halves(judged) or not judged.decides:  # thresholds are tuned on other files
            row[column] = judged.score(_values(judged, oof.members))
    row |= aucs.groupby(competition.taxonomy["class_name"]).mean().add_prefix("AUC ").to_dict()
    if competition.soundscapes.query("labelled")["site"].nunique() <= _MOST_SITES:
        row |= {f"AUC {site}": oof.score(values, rows) for site, rows in _sites(oof).items()}
    return row


def _differences(runs: Sequence[Run]) -> pd.DataFrame:
    """Each run's nearest named recipe, and the changes and inputs that differ between the runs that they apply to."""
    rows: list[dict[str, object]] = []
    shown = ["n_folds", "group_by", "teacher", "weights", "own parts"]
    for run in runs:
        info = run.info
        if not info["recipe"]:
            rows.append({"recipe": "outside model"})
            continue
        name, changes = nearest_recipe(info["recipe"])
        shown += changes
        idle = [*Recipe(**info["recipe"]).idle_settings(), "steps"]  # the steps that it took have a column
        row: dict[str, object] = {
            setting: str(value) for setting, value in info["recipe"].items() if setting not in idle
        }
        row |= {"recipe": name, "n_folds": str(info["n_folds"]), "teacher": ", ".join(info["teachers"])}
        row["group_by"] = info["group_by"] or "the folder's"
        rows.append(row | {"weights": info["parent"] or "", "own parts": ", ".join(info["custom"])})
    table = pd.DataFrame(rows)
    differing = [name for name in table if name in shown and table[name].nunique() > 1]
    return table[["recipe", *differing]].fillna("")


def step_table(oof: OutOfFold) -> pd.DataFrame:
    """What each post-processing step gives alone, on the equal blend of all members, beside the best member."""
    if not halves(oof):
        return pd.DataFrame()
    everyone = oof.members
    decides = oof.decides
    answers = {"all members": _values(oof, everyone)}
    for step in steps_to_try(oof) + [{"combine": "vote"}] * decides:
        answers["all members, {}={}".format(*next(iter(step.items())))] = _values(oof, everyone, PostProcessing(**step))
    if (start := starting_rule(oof, {})).without("two_level") != _PLAIN:
        answers["all members, as the search starts"] = _values(oof, everyone, start)
    answers["best member"] = cross_fit(oof, _best_member)
    metrics = dict.fromkeys([oof.metric, *["pooled_f1"] * decides])
    return pd.DataFrame(
        {oof.measure(m).label: {name: score_by_halves(oof, v, m) for name, v in answers.items()} for m in metrics}
    )


def paper_table(oof: OutOfFold, focal: OutOfFold, trials: int = 3) -> pd.DataFrame:
    """Table 1 of Schlüter 2021: F-scores of members and ensembles, and who is in which ensemble.

    `focal` is `predict_oof(..., focal=True, mixed=False)` for the same runs, and is judged at a probability of 0.5.
    """
    oof = oof.judged_by("pooled_f1")
    focal = focal.judged_by("pooled_f1")
    if not halves(oof):
        return pd.DataFrame()

    def removal(rule: PostProcessing, part: OutOfFold) -> Blend:
        return fit(part, remove_at_random(part, rule, trials), rule)[0]

    ensembles = {"all": _blend_of(oof.members)} | {
        f"removal, {pooling} pooling": functools.partial(removal, PostProcessing(pooling=pooling))
        for pooling in ("own", "max")
    }
    ways = {member.name: _blend_of([member]) for member in oof.members}
    ways |= {f"ensemble: {name}": make_blend for name, make_blend in ensembles.items()}
    chosen = {name: make_blend(oof).members for name, make_blend in ways.items()}
    rows = {}
    for name, make_blend in ways.items():
        values = cross_fit(oof, make_blend)
        at_half = Blend.of(oof.competition, chosen[name], _PLAIN, Stage([1.0] * len(chosen[name]), 0.0))
        row: dict[tuple[str, str], object] = {}
        if oof.is_focal:  # these very files chose the ensembles, so only the cross-fitted score is fair
            row["pooled F", "focal"] = oof.score(values)
        else:
            row["pooled F", "focal"] = (
                focal.score(focal.answer(at_half)) if set(chosen[name]) <= set(focal.members) else np.nan
            )
            row |= {("pooled F", site): oof.score(values, windows) for site, windows in _sites(oof).items()}
            row["pooled F", "all sites"] = oof.score(values)
            row["row-wise F1", "all sites"] = oof.score(values, metric="row_f1")
        rows[name] = row | {
            ("member of", title): "x" * (name in [m.name for m in chosen[f"ensemble: {title}"]]) for title in ensembles
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def best_pair(table: pd.DataFrame, group_by: str) -> list[str]:
    """From a `run_table`, the best run of this grouping, and the next best of its fold if there is one."""
    score = "own metric" if "own metric" in table else "AUC"
    ranked = table.dropna(subset=score).sort_values(score, ascending=False)
    if "group_by" in ranked:
        ranked = ranked[ranked["group_by"].isin(["", group_by])]
    folds = ranked["fold"]
    of_best_fold = folds.isna() | folds.isin(folds.dropna().head(1))  # an outside model has no fold, and suits any
    return list(ranked.index[of_best_fold][:2])


class Comparison(NamedTuple):
    """The first run's score less the second's, with a 95% interval."""

    difference: float
    low: float
    high: float
    verdict: str
    names: str

    def __str__(self) -> str:
        if np.isnan(self.difference):
            return f"{self.names}: {self.verdict}"
        return f"{self.verdict} {self.names}: {self.difference:+.3f}, 95% interval {self.low:+.3f} to {self.high:+.3f}."


def compare(
    competition: Competition,
    runs: Sequence[Run],
    first: str,
    second: str,
    work_dir: StrPath,
    metric: OwnMetric | None = None,
) -> Comparison:
    """Compare two runs by name on the classes of both, with a paired bootstrap over the files that are new to both."""
    by_name = {run.name: run for run in runs}
    for name in (first, second):
        check_choice("run", name, by_name)
    pair = [by_name[first], by_name[second]]
    oof = predict_oof(competition, pair, work_dir, members=[first, second]).judged_by(metric)
    return bootstrap(oof.for_classes([name for name in pair[0].spec.classes if name in pair[1].spec.classes]))


def bootstrap(oof: OutOfFold) -> Comparison:
    """Compare the two members of `oof`."""
    names = " minus ".join(member.name for member in [*oof.members, *oof.unscored])
    if len(oof.members) < 2 or len(oof.files) < _FEWEST_FILES:
        verdict = " ".join([f"We cannot tell: fewer than {_FEWEST_FILES} files can score both.", *oof.notes])
        return Comparison(np.nan, np.nan, np.nan, verdict, names)
    first = _values(oof, oof.members[:1])
    second = _values(oof, oof.members[1:])
    rng = np.random.default_rng(0)
    by_file = [np.flatnonzero(oof.file_of == file) for file in range(len(oof.files))]
    draws = rng.choice(len(by_file), (_DRAWS, len(by_file)))
    samples = (np.concatenate([by_file[file] for file in draw]) for draw in draws)
    low, high = np.nanpercentile([oof.score(first, rows) - oof.score(second, rows) for rows in samples], [2.5, 97.5])
    winner = oof.members[int(high < 0)].name
    verdict = f"{winner} is better" if low > 0 or high < 0 else "We cannot tell which is better"
    return Comparison(
        oof.score(first) - oof.score(second), low, high, f"{verdict}, by {oof.measure().label} on {oof}.", names
    )
