"""A run with a user's own model has all that a run has."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ROOT, run_notebook, with_own_model
from own_models import Framewise, Lstm, Sed
from safetensors.torch import load_file
from torch import nn

import kitlib
from kitlib import KitError
from kitlib.ensemble.members import join_folds
from kitlib.experiments import job, own_parts
from kitlib.files import audio
from kitlib.plots.mistakes import case_figure
from kitlib.training.loop import Trainer

SIZES = {"steps": 4, "batch_size": 4, "validation_clips": 8, "backgrounds": 2}
BRIEF = kitlib.get_recipe("demo", **SIZES)

pytestmark = pytest.mark.usefixtures("without_gpu")


def weights(run):
    return load_file(run.folder / "model.safetensors")


@pytest.fixture(scope="module", autouse=True)
def trials_in_a_thread():
    """Saves importing torch for each run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(own_parts, "ProcessPoolExecutor", ThreadPoolExecutor)
        yield


@pytest.fixture(scope="module")
def work(trained, tmp_path_factory):
    return shutil.copytree(trained, tmp_path_factory.mktemp("own") / "work")


@pytest.fixture(scope="module")
def mine(demo, work):
    return kitlib.train(demo, BRIEF, work / "runs/mine", model=Framewise)


def test_two_processes_resume_exactly_in_a_new_kernel_with_ema(demo, tmp_path):
    with_own_model(shutil.copyfile(ROOT / "notebooks/03_train.ipynb", tmp_path / "train.ipynb"))
    overrides = SIZES | {"excerpt_s": 1, "average_weights": 0.5}
    options = {"data_dir": demo.folder, "overrides": overrides, "processes": 2}

    def train(name, **more):
        return run_notebook(tmp_path / "train.ipynb", tmp_path, name=name, **options, **more)

    assert "stopped after 1 step" in train("parts", max_minutes=0.001)
    assert "parts is resumed" in train("parts")
    train("whole")
    torch.testing.assert_close(*map(weights, kitlib.find_runs(tmp_path / "work")), rtol=0, atol=0)


def test_it_is_skipped_and_its_folds_are_one_member(demo, mine, tmp_path, capsys):
    assert kitlib.train(demo, BRIEF, mine.folder, model=Framewise).info == mine.info
    assert "mine is finished, and is skipped" in capsys.readouterr().out
    with pytest.raises(KitError, match="your model has"):
        kitlib.train(demo, BRIEF, mine.folder, model=Lstm)
    other_fold = kitlib.train(demo, BRIEF, tmp_path / "other", fold=1, model=Framewise)
    assert list(join_folds([mine, other_fold]).values()) == [[mine, other_fold]]


def test_it_blends_with_the_kits_runs_and_is_reviewed(demo, work, mine, tmp_path):
    runs = kitlib.find_runs(work)
    oof = kitlib.predict_oof(demo, runs, work, members=["first", "mine"])
    blend = kitlib.search(oof, weights={"first": 1, "mine": 1})
    assert kitlib.pack(blend, runs, tmp_path / "bundle").iloc[:, -1].max() < 1e-3
    assert len(kitlib.predict(tmp_path / "bundle", demo.soundscapes["path"][0])) == 12
    blend.save(tmp_path / "blend.json")
    review = kitlib.review(demo, runs, work, tmp_path / "blend.json")
    curves = {line.get_label(): line for line in case_figure(review, review.misses(1).iloc[0]).axes[1].lines}
    assert np.ptp(curves["mine"].get_ydata()) > 0


@pytest.mark.parametrize("excerpt_s", [2.5, 10, 20])
def test_a_window_is_scored_on_excerpts_of_the_length_it_trained_on(demo, tmp_path, excerpt_s):
    run = kitlib.train(demo, BRIEF.replace(excerpt_s=excerpt_s), tmp_path / "run", model=Framewise)
    path = demo.soundscapes["path"][0]
    starts = [30, 32.5] if excerpt_s < 5 else [32.5 - excerpt_s / 2]
    waves = torch.from_numpy(np.stack([audio.read_excerpt(path, start, excerpt_s) for start in starts]))
    model = kitlib.load_model(run.folder, model=Framewise)
    expected = model(waves).amax(0).sigmoid().detach()
    np.testing.assert_allclose(
        kitlib.predict(run, path).set_index("start").loc[30, model.classes].astype(float), expected, atol=1e-4
    )


def test_it_teaches_and_is_taught(demo, work, mine, tmp_path):
    assert kitlib.embed(mine.folder, demo.soundscapes["path"][0]).shape == (12, 3 + 24)
    probe = kitlib.train(demo, kitlib.get_recipe("probe", backgrounds=2), work / "runs/probe", teacher="mine")
    assert kitlib.load_model(probe.folder).in_features == 24
    student = kitlib.train(demo, BRIEF, work / "runs/student", teacher="mine")
    distilled = kitlib.train(demo, BRIEF, work / "runs/distilled", teacher="first", model=Framewise)
    [labelled] = kitlib.noisy_student(demo, BRIEF, [mine], ["mine"], work, rounds=1, model=Framewise)
    assert [run.info["teachers"] for run in (student, distilled, labelled)] == [["mine"], ["first"], ["mine"]]
    assert distilled.history["train_loss"].item() > 5  # the distance from the teacher's embeddings


def test_it_starts_from_its_own_checkpoint_and_from_its_run(demo, tmp_path):
    state = Sed(len(demo.classes)).state_dict()
    torch.save(state, tmp_path / "last.pt")
    barely = BRIEF.replace(excerpt_s=1, learning_rate=1e-7)
    first = kitlib.train(demo, barely, tmp_path / "first", model=Sed, weights=tmp_path / "last.pt")
    second = kitlib.train(demo, barely, tmp_path / "second", model=Sed, weights=first.folder)
    for key, weight in kitlib.load_model(second.folder, model=Sed).named_parameters():
        torch.testing.assert_close(weight, state[key], rtol=0, atol=1e-5)


class Deep(Framewise):
    """Each layer gains a hundredfold, until its batch norm has learnt to undo that."""

    def __init__(self, n_classes):
        super().__init__(n_classes)
        for _ in range(3):
            layer = nn.Conv1d(24, 24, 1)
            layer.weight.data *= 100
            self.conv.extend([layer, nn.BatchNorm1d(24)])


def test_the_trial_export_is_of_a_model_whose_batch_norms_fit_the_data(demo, tmp_path, monkeypatch):
    export = mock.Mock(side_effect=KitError("enough"))
    monkeypatch.setattr(job, "export", export)
    with pytest.raises(KitError, match="enough"):
        kitlib.train(demo, BRIEF, tmp_path / "run", model=Deep)
    model, *_, excerpt = export.call_args.args
    assert model.eval()(torch.from_numpy(excerpt)[None]).abs().max() < 100


class Branching(Framewise):
    def image(self, waves):
        return super().image(waves if waves.max() < 1 else waves / waves.max())


def test_a_model_that_cannot_be_exported_fails_before_training(demo, tmp_path, monkeypatch):
    monkeypatch.delattr(Trainer, "step")
    with pytest.raises(KitError, match="cannot be exported to ONNX.*at `.*waves.max.*data-dependent"):
        kitlib.train(demo, BRIEF, tmp_path / "run", model=Branching)
    assert not (tmp_path / "run").exists()


def test_it_starts_afresh_when_a_round_offers_the_weights_of_the_kits_network(demo, work, capsys):
    labels = kitlib.pseudo_label(demo, kitlib.find_runs(work), ["first"], work_dir=work).save(work / "offered")
    offer = {"pseudo_labels": labels, "weights": work / "runs/first"}
    run = kitlib.train(demo, BRIEF.replace(pseudo_share=0.3), work / "afresh", model=Framewise, **offer)
    assert run.info["weights"] is None and "starts afresh" in capsys.readouterr().out
