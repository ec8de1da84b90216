"""The mistakes that 06_review shows."""

import copy
import dataclasses
import io
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import soundfile
from helpers import run_notebook
from sklearn.metrics import average_precision_score, roc_auc_score

import kitlib
from kitlib.ensemble.review import review
from kitlib.inference.blend import Blend
from kitlib.inference.run import Run, find_runs
from kitlib.plots.mistakes import case_figure, class_scores, show_cases


@pytest.fixture(scope="module")
def runs(trained):
    return find_runs(trained)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("review")


@pytest.fixture(scope="module")
def plain(demo, runs, work):
    return review(demo, runs, work, work / "blend.json")


def test_the_blend_is_reviewed_as_it_predicts_and_on_unseen_files(demo, runs, work, trained):
    result = review(demo, runs, work, trained / "blend.json")
    paths = list(result.oof.files["path"])
    assert paths and not {Path(path).stem for path in paths} & set().union(*(run.seen for run in runs))
    predicted = kitlib.predict(trained / "bundle", paths)[demo.classes].to_numpy()
    np.testing.assert_allclose(result.blended, predicted, atol=1e-4)
    table = result.class_table()
    for code, row in table.iterrows():
        truth = [code in labels for labels in result.oof.windows["labels"]]
        scores = result.blended[:, demo.classes.index(code)]
        assert row["AUC"] == pytest.approx(roc_auc_score(truth, scores))
        assert row["average precision"] == pytest.approx(average_precision_score(truth, scores))
    assert f"a cmAP of {table['average precision'].mean():.3f}" in str(result)


def test_without_a_blend_of_these_runs_all_are_averaged(demo, runs, work, trained, plain, tmp_path):
    assert "no blend yet" in str(plain) and list(plain.members) == ["first", "second"]
    blend = Blend.load(trained / "blend.json")
    members = [dataclasses.replace(member, runs={"gone": "0" * 64}) for member in blend.members]
    dataclasses.replace(blend, members=members).save(tmp_path / "blend.json")
    stale = review(demo, runs, work, tmp_path / "blend.json")
    assert "other runs" in str(stale)
    np.testing.assert_array_equal(stale.blended, plain.blended)


def test_planted_mistakes_come_first(plain, demo):
    truth = plain.oof.truth
    alarm, miss, quarrel = map(tuple, (np.argwhere(~truth)[40], np.argwhere(truth)[9], np.argwhere(truth)[3]))
    values = np.where(truth, 0.9, 0.1)
    values[alarm], values[miss] = 0.8, 0.2
    other = values.copy()
    other[quarrel] = 0.3
    result = dataclasses.replace(plain, blended=values, members={"one": values, "other": other})
    assert len(result.disagreements()) == 1
    for cases, (row, column) in zip(
        [result.false_alarms(), result.misses(), result.disagreements()], [alarm, miss, quarrel]
    ):
        window, case = plain.oof.windows.iloc[row], cases.iloc[0]
        assert list(case[:4]) == [Path(window["path"]).name, window["start"], window["end"], demo.classes[column]]
        assert (case["name"], case["probability"]) == (demo.taxonomy["common_name"].iloc[column], values[row, column])
        assert cases["class"].value_counts().max() <= 2


def test_where_decisions_are_submitted_a_mistake_is_a_wrong_decision(demo, runs, work):
    edition = demo.edition.replace(metric="row_f1")
    result = review(dataclasses.replace(demo, edition=edition), runs, work, work / "blend.json")
    called, truth = result.oof.answer(result.blend), result.oof.truth
    for cases, wrong in [(result.false_alarms(99), called & ~truth), (result.misses(99), truth & ~called)]:
        assert bool(len(cases)) == wrong.any()
        assert all(wrong[row, demo.classes.index(code)] for row, code in cases["class"].items())
    table = result.class_table()
    assert (table["recall"] * table["labelled windows"]).sum() == pytest.approx((called & truth).sum())


def test_without_labelled_soundscapes_focal_recordings_are_reviewed(demo, runs, work, monkeypatch):
    shown = []
    monkeypatch.setattr("kitlib.plots.mistakes.display", lambda *things: shown.extend(things))
    taxonomy = demo.taxonomy.assign(common_name=r"<b>$\nonsense{$")
    result = review(dataclasses.replace(demo, windows=demo.windows[:0], taxonomy=taxonomy), runs, work, work / "none")
    assert "focal recordings" in str(result)
    case = result.misses().iloc[0]
    assert (case["start"], case["end"]) == (0, 8) and Path(case["file"]).stem not in runs[0].seen
    show_cases(result, result.misses(1))
    table, _, player = shown
    assert "&lt;b&gt;" in table._repr_html_() and "<b>" not in table._repr_html_()
    assert soundfile.info(io.BytesIO(player.data)).duration == 8
    for figure in (case_figure(result, case), class_scores(result)):
        figure.savefig(io.BytesIO(), dpi=20)


def test_without_held_out_files_nothing_is_scored(demo, runs, work, capsys):
    seen = demo.recordings[demo.recordings["id"].isin(runs[0].seen)]
    result = review(dataclasses.replace(demo, windows=demo.windows[:0], recordings=seen), runs, work, work / "none")
    assert "No labelled file is known to be new" in str(result) and result.class_table().empty
    assert not class_scores(result).axes[0].axison
    for cases in (result.false_alarms(), result.misses(), result.disagreements()):
        show_cases(result, cases)
    assert capsys.readouterr().out.count("There are none") == 3


def test_notebook(demo, trained, tmp_path):
    shutil.copytree(trained / "runs", tmp_path / "elsewhere")
    places = {"data_dir": demo.folder, "run_dirs": [str(tmp_path / "elsewhere")]}
    shown = run_notebook("notebooks/06_review.ipynb", tmp_path, cases=1, **places)
    assert shown.count("<Figure") == 4 and shown.count("Audio object") == 3 and "Synthetic" in shown
    assert pd.read_csv(tmp_path / "work" / "review_classes.csv")["AUC"].is_monotonic_increasing


def test_a_refit_that_came_after_the_search_changes_nothing(demo, runs, work, trained):
    refits = [Run(run.folder, copy.deepcopy(run.info) | {"fold": "all"}) for run in runs]
    for number, refit in enumerate(refits):
        refit.info["network"]["sha256"] = str(number) * 64
    with mock.patch("kitlib.ensemble.members.cpu_seconds", return_value=1.0):
        before, after = (review(demo, some, work, trained / "blend.json") for some in (runs, runs + refits))
    np.testing.assert_array_equal(after.blended, before.blended)


def test_only_a_blend_that_confirms_most_labels_corrects_one(demo, runs, work):
    result = review(demo, runs, work, work / "blend.json", focal=True)
    truth = result.oof.truth
    right = np.where(truth, 0.9, 0.01)
    single = np.flatnonzero(truth.sum(axis=1) == 1)

    def proposals(rows, values=right):
        values = values.copy()
        values[rows] = np.roll(right[rows], 1, axis=1)
        return dataclasses.replace(result, blended=values).label_errors()

    row = single[0]
    other = (truth[row].argmax() + 1) % len(demo.classes)
    expected = [result.oof.files["filename"].iloc[row], demo.classes[other]]
    assert proposals([row])[["filename", "primary_label"]].to_numpy().tolist() == [expected]
    assert proposals(single[::3]).empty
    for never_found in (other, truth[row].argmax()):
        assert proposals([row], np.where(np.arange(len(demo.classes)) == never_found, 0.01, right)).empty


def test_a_calibration_is_not_applied_to_other_members_than_its_own(demo, runs, work, trained, tmp_path):
    both = kitlib.search(kitlib.predict_oof(demo, runs, work), weights={"first": 1, "second": 1})
    dataclasses.replace(both, calibration=[9.0, 5.0]).save(tmp_path / "blend.json")
    assert review(demo, runs, work, tmp_path / "blend.json", focal=True).blend.calibration == [9, 5]
    with mock.patch("kitlib.ensemble.oof.may_know_focal", lambda some: some[0].name == "first"):
        assert review(demo, runs, work, tmp_path / "blend.json", focal=True).blend.calibration == [1, 0]
