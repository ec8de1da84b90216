"""What 3dea933 stored opens, predicts what it did, is skipped or resumed, and blends. All of it is synthetic."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from write_additions import own_loss

import kitlib
from kitlib.competition.split import with_folds
from kitlib.recipes import Recipe
from kitlib.submit.own_step import from_source
from kitlib.teachers.pseudo_labels import PseudoLabels

TEST_FILE = "test_soundscapes/BC2026_Test_0001_S02_20260201_050000.ogg"


@pytest.fixture
def stored(tmp_path):
    """The competition, its work folder, and what that release computed from them."""
    for name in ("format-1.tar.xz", "additions.tar.xz"):
        with tarfile.open(Path(__file__).with_name(name)) as archive:
            archive.extractall(tmp_path, filter="data")
    (tmp_path / "data/test_soundscapes/test.ogg").rename(tmp_path / "data" / TEST_FILE)
    expected = json.loads((tmp_path / "additions/expected.json").read_text())
    return kitlib.read_competition(tmp_path / "data"), tmp_path / "additions/work", expected


def train_again(competition, run, folder=None, **options):
    return kitlib.train(competition, Recipe(**run.info["recipe"]), folder or run.folder, **options)


def test_each_run_predicts_what_it_did(stored):
    competition, work, expected = stored
    runs = kitlib.find_runs(work)
    assert [run.name for run in runs] == ["first", "outside", "own", "probe", "stopped", "student"]
    for run in runs:
        predicted = kitlib.predict(run.folder, competition.folder / TEST_FILE)
        np.testing.assert_allclose(predicted.iloc[:, 3:], expected[run.name], atol=1e-4)


def test_the_calibrated_blend_with_priors_and_an_own_step_submits_what_it_did(stored):
    competition, work, expected = stored
    blend = kitlib.Blend.load(work / "blend.json")
    assert blend.calibration != [1, 0] and blend.call_rates and blend.rule.prior == 0.5
    kitlib.pack(blend, kitlib.find_runs(work), work / "repacked")
    for bundle in (work / "bundle", work / "repacked"):
        predicted = kitlib.predict(bundle, competition.folder / TEST_FILE)
        np.testing.assert_allclose(predicted[competition.classes], expected["bundle"], atol=1e-4)
        step = from_source(blend.postprocess)
        submitted = kitlib.write_submission(bundle, competition.folder, work / "submission.csv", postprocess=step)
        np.testing.assert_allclose(submitted[competition.classes], expected["submission"], atol=1e-4)


def test_finished_runs_are_skipped_and_the_stopped_one_resumes(stored):
    competition, work, _ = stored
    runs = {run.name: run for run in kitlib.find_runs(work)}
    for name, teacher in {"first": None, "probe": "outside", "student": "first"}.items():
        assert train_again(competition, runs[name], teacher=teacher).info == runs[name].info
    resumed = train_again(competition, runs["stopped"], pseudo_labels=work / "pseudo_labels-2")
    assert (runs["stopped"].info["steps"], resumed.info["steps"], resumed.info["state"]) == (1, 4, "finished")
    assert len(kitlib.log_experiments(work, [runs["first"], runs["probe"]])) == 3


def test_a_run_with_own_code_is_skipped_on_the_users_word(stored):
    competition, work, _ = stored
    run = kitlib.Run.open(work / "runs/own")
    with pytest.raises(kitlib.KitError, match="your loss has no repeatable trial.*same_code=True"):
        train_again(competition, run, loss=own_loss)
    assert train_again(competition, run, loss=own_loss, same_code=True).info == run.info


def test_labelling_again_with_the_last_teacher_adds_no_round(stored):
    competition, work, _ = stored
    labels = kitlib.pseudo_label(competition, kitlib.find_runs(work), ["student"], cap=1, work_dir=work)
    assert labels.save(work / "pseudo_labels") == work / "pseudo_labels-2"


def test_the_split_holds_and_a_new_fold_joins_the_stored_one(stored):
    competition, work, _ = stored
    table = pd.read_csv(work / "folds.csv")
    split = with_folds(competition, 3, work / "folds.csv")
    assert [*split.recordings["fold"], *split.soundscapes["fold"]] == list(table["fold"])
    first = kitlib.Run.open(work / "runs/first")
    second = train_again(competition, first, work / "runs/second", fold=1)
    oof = kitlib.predict_oof(competition, [first, second], work)
    assert len(oof.members) == 1 and oof.files["site"].nunique() == 2


def test_both_rounds_of_pseudo_labels_are_whole(stored):
    competition, work, expected = stored
    for name, teacher in {"pseudo_labels": "first", "pseudo_labels-2": "student"}.items():
        labels = PseudoLabels.load(work / name, competition.classes).for_fold(0)
        np.testing.assert_array_equal(labels.targets, expected[name])
        assert labels.teachers == [teacher] and labels.seen == kitlib.Run.open(work / "runs" / teacher).seen


def test_the_stored_embeddings_are_read_and_not_computed_again(stored):
    competition, work, expected = stored
    (work / "runs/outside/model.onnx").unlink()
    embedded = kitlib.embed(work / "runs/outside", competition.folder / TEST_FILE)
    np.testing.assert_array_equal(embedded.iloc[:, 3:], expected["embeddings"])
