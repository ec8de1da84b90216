"""Pseudo-labels owe nothing to held-out labels, and a new round is never lost."""

import dataclasses
import shutil

import numpy as np
import pytest

import kitlib
from kitlib.ensemble.members import join_folds
from kitlib.experiments.examples import build_dataset
from kitlib.teachers.pseudo_labels import PseudoLabels, sharpen
from kitlib.workspace import pseudo_labels_for


@pytest.fixture(scope="module")
def labels(demo, trained):
    return kitlib.pseudo_label(demo, kitlib.find_runs(trained), ["first"], work_dir=trained)


@pytest.mark.parametrize("weights", [None, {"first": 1, "untrained": 3}])
def test_a_blend_teaches_a_fold_the_same_whatever_its_held_out_labels(demo, trained, tmp_path, weights):
    untrained = kitlib.train(demo, kitlib.get_recipe("demo", steps=1, batch_size=2), tmp_path / "untrained")
    runs, taught = [kitlib.Run.open(trained / "runs/first"), untrained], []
    for competition in (
        demo,
        dataclasses.replace(demo, windows=demo.windows.assign(labels=list(demo.windows["labels"])[::-1])),
    ):
        blend = kitlib.search(kitlib.predict_oof(competition, runs, tmp_path), weights=weights)
        taught.append(kitlib.pseudo_label(competition, runs, blend, work_dir=tmp_path))
    for fold in (0, 3):  # with three sites, fold 3 holds out the same as fold 0
        np.testing.assert_array_equal(*(labels.for_fold(fold).targets for labels in taught))
    assert not np.allclose(*(labels.for_fold("all").targets for labels in taught), atol=0.05)


def test_by_default_a_networks_labels_are_sharpened_and_not_capped(demo, trained, labels):
    predicted = kitlib.predict(trained / "runs/first", demo.soundscapes["path"][~demo.soundscapes["labelled"]])
    np.testing.assert_allclose(labels.targets, predicted[demo.classes] ** 1.5, atol=2e-3)


def test_balanced_draws_give_a_rare_class_as_much_as_a_common_one(demo, labels):
    targets = np.zeros_like(labels.targets)
    targets[:30, 0] = 1
    targets[30:32, 1] = [1, 0.5]
    recipe = kitlib.get_recipe("demo", pseudo_share=0.3, pseudo_balance=1)
    chances = build_dataset(demo, recipe, "all", pseudo=dataclasses.replace(labels, targets=targets)).pools[-1].chances
    assert chances == pytest.approx([1 / 30] * 30 + [0.8, 0.2] + [0] * 4, abs=1e-3)


def test_labels_of_other_audio_or_other_windows_are_a_new_round(demo, labels, tmp_path):
    other_audio = dataclasses.replace(labels, by_fold={0: dataclasses.replace(labels, targets=labels.targets[::-1])})
    other_windows = dataclasses.replace(labels, windows=labels.windows.assign(end=labels.windows["end"] + 5))
    rounds = [one.save(tmp_path / "labels") for one in (labels, labels, other_audio, other_audio, other_windows)]
    assert [folder.name for folder in rounds] == ["labels", "labels", "labels-2", "labels-2", "labels-3"]
    stored = PseudoLabels.load(rounds[2], demo.classes).for_fold(0)
    np.testing.assert_array_equal(stored.targets, labels.targets[::-1])


def test_a_student_notices_other_labels_in_the_place_of_a_deleted_round(demo, labels, tmp_path):
    recipe = kitlib.get_recipe("demo", steps=1, batch_size=2, validation_clips=2, backgrounds=2, pseudo_share=0.3)
    folder = labels.save(tmp_path / "labels")
    kitlib.train(demo, recipe, tmp_path / "student", fold="all", pseudo_labels=folder)
    shutil.rmtree(folder)
    assert dataclasses.replace(labels, targets=labels.targets[::-1]).save(folder) == folder
    with pytest.raises(kitlib.KitError, match="labels or noise differ"):
        kitlib.train(demo, recipe, tmp_path / "student", fold="all", pseudo_labels=folder)


def test_an_attached_round_is_kept_bit_for_bit(demo, labels, tmp_path, monkeypatch):
    labels.save(tmp_path / "input/earlier/labels")
    (tmp_path / "working").mkdir()
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(tmp_path))
    here = dataclasses.replace(labels, targets=labels.targets + 0.004).save(tmp_path / "working/labels")
    assert here.name == "labels"
    np.testing.assert_array_equal(PseudoLabels.load(here, demo.classes).targets, labels.targets)


def test_the_folds_and_the_refit_of_a_blends_student_are_one_member(demo, trained, tmp_path):
    recipe = kitlib.get_recipe("demo", steps=1, batch_size=2, validation_clips=2, backgrounds=2)
    runs = kitlib.find_runs(trained)
    blend = kitlib.search(kitlib.predict_oof(demo, runs, trained), weights={"first": 1, "second": 3})
    students = [
        kitlib.train(demo, recipe, tmp_path / f"runs/{fold}", fold=fold, teacher=blend, resume_from=[trained])
        for fold in (0, "all")
    ]
    assert list(join_folds(students).values()) == [students]


def test_a_student_takes_the_newest_round_after_one_was_deleted_or_is_attached(labels, tmp_path, monkeypatch):
    def save(power, work):
        return labels.map(lambda targets: targets**power).save(work / "pseudo_labels")

    earlier, work = tmp_path / "input/earlier", tmp_path / "working"
    first, _ = save(1, earlier), save(2, earlier)
    shutil.rmtree(first)
    assert save(3, earlier) == pseudo_labels_for(earlier / "runs/new", earlier) == earlier / "pseudo_labels-3"
    work.mkdir()
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(tmp_path))
    assert save(4, work) == pseudo_labels_for(work / "runs/new", work) == work / "pseudo_labels-4"


@pytest.mark.parametrize(("absent", "power"), [(0.001, 0.6), (0.01, 1)])
def test_a_timid_teacher_is_lifted_unless_its_absent_classes_add_up(absent, power):
    probabilities = np.array([[0.2] * 2 + [absent] * 200])
    np.testing.assert_allclose(sharpen(probabilities, None, np.inf), probabilities**power, rtol=1e-5)
