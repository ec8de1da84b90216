"""A metric of one's own, and label rows that are longer than the windows."""

import json

import numpy as np
import pytest
from simulated import simulated

import kitlib
from kitlib import KitError
from kitlib.competition.metrics import macro_auc, row_f1

MEMBERS = [("junk", 0.1, -1), ("dear", 6, 1.5), ("cheap", 0.5, 1.4), ("best", 3, 2)]


def names(blend):
    return [member.name for member in blend.members]


def test_the_search_follows_the_function_even_against_the_auc():
    def backwards(truth, scores):
        return -macro_auc(truth, scores)

    blend = kitlib.search(simulated(MEMBERS), metric=backwards)
    assert names(blend) == ["junk"] and -0.4 < blend.report["score"] < 0
    assert str(blend).startswith("Out-of-fold backwards -0.")
    assert kitlib.Blend.from_json(json.loads(json.dumps(blend.to_json())), "blend.json") == blend


@pytest.mark.parametrize("factor", [0.001, 100])
def test_its_units_do_not_matter(factor):
    oof = simulated(MEMBERS)
    usual = kitlib.search(oof)
    scaled = kitlib.search(oof, metric=lambda truth, scores: factor * macro_auc(truth, scores) - 7)
    assert (names(scaled), scaled.rule, scaled.stages) == (names(usual), usual.rule, usual.stages)
    assert scaled.report["score"] == pytest.approx(factor * usual.report["score"] - 7)


@pytest.mark.parametrize(("year", "kind"), [(2026, "f"), (2021, "b")])
def test_it_is_given_what_is_submitted_and_cannot_spoil_it(year, kind):
    def greedy(truth, scores):
        assert (truth.dtype.kind, scores.dtype.kind) == ("b", kind) and 0 <= scores.min() <= scores.max() <= 1
        score = row_f1(truth, scores > 0.5)
        truth[:] = False
        return score

    oof = simulated(MEMBERS[2:], year=year).judged_by(greedy)
    assert kitlib.search(oof).report["metric"] == "greedy" and oof.truth.any()
    assert kitlib.step_table(oof).columns[0] == "greedy"


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        (lambda truth, scores: np.nan, "gives NaN"),
        (lambda truth, scores: scores.mean(axis=0), "must give one number"),
        (lambda truth, scores: 1 / 0, "ZeroDivisionError"),
        ("padded_cmap", "must be a function"),
    ],
)
def test_a_metric_that_gives_no_number_is_refused(metric, cause):
    with pytest.raises(KitError, match=cause):
        kitlib.search(simulated(MEMBERS[2:]), metric=metric)


def test_the_run_table_and_the_comparison_use_it(demo, trained, tmp_path):
    def percent(truth, scores):
        return 100 * macro_auc(truth, scores)

    runs = kitlib.find_runs(trained)
    table = kitlib.run_table(demo, runs, tmp_path, metric=percent)
    assert list(table["own metric"]) == pytest.approx(list(100 * table["AUC"]))
    oof = kitlib.predict_oof(demo, runs, tmp_path, focal=True, mixed=False).judged_by(percent)
    assert "by percent on" in str(kitlib.ensemble.compare.bootstrap(oof))


@pytest.mark.parametrize("window_s", [3, 2.5, 8])
def test_label_rows_that_do_not_fit_the_windows_are_scored_whole(demo, trained, tmp_path, window_s):
    runs = kitlib.find_runs(trained)
    competition = kitlib.read_competition(demo.folder, window_s=window_s)
    assert f"a row of 5 s does not tell what is in a window of {window_s} s" in str(competition)
    assert competition.windows.equals(demo.windows)
    usual, other = (kitlib.predict_oof(data, runs, tmp_path) for data in (demo, competition))
    blend = kitlib.search(other)
    assert blend.edition.window_s == window_s and other.kind == "soundscapes"
    assert other.table(other.answer(blend)).equals(usual.table(usual.answer(blend)))
