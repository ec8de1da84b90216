"""The examples of docs/cookbook.md, run as they are written, with a tiny recipe and a tiny backbone."""

import dataclasses
import re
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import ROOT

import kitlib
from kitlib.competition.metrics import macro_auc
from kitlib.competition.origins import ANY_FOCAL
from kitlib.ensemble import search
from kitlib.experiments import own_parts
from kitlib.submit import offline
from kitlib.submit.own_step import from_source
from kitlib.teachers.pseudo_labels import PseudoLabels
from kitlib.training import losses

TINY = kitlib.get_recipe("demo", steps=4, batch_size=4, excerpt_s=1, validation_clips=8, backgrounds=2)
BLOCKS = {
    section.partition("\n")[0].strip("# "): re.findall(r"```python\n(.*?)```", section, re.S)
    for section in (ROOT / "docs/cookbook.md").read_text(encoding="utf-8").split("\n## ")
}


@pytest.fixture
def work(tmp_path):
    return tmp_path / "work"


@pytest.fixture
def cook(demo, work, monkeypatch):
    """Runs a section's code after the page's first lines, and returns the names that it defines."""
    create_model = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained=False, **options: create_model("test_efficientnet", **options)
    )
    monkeypatch.setattr(own_parts, "ProcessPoolExecutor", ThreadPoolExecutor)  # saves importing torch for each run
    work.mkdir()

    def run(code, names):
        script = work.parent / f"example_{len(list(work.parent.glob('*.py')))}.py"
        script.write_text(code)
        return runpy.run_path(str(script), names)

    def cook(section, settings=TINY):
        names = run(BLOCKS["Cookbook"][0], {"data_dir": demo.folder, "work_dir": work})
        return run("\n".join(BLOCKS[section]), names | {"settings": settings})

    return cook


def test_every_section_is_cooked():
    source = (ROOT / "tests/test_cookbook.py").read_text()
    assert [section for section in BLOCKS if f'cook("{section}"' not in source] == ["Cookbook"]


def test_a_predictor(cook):
    assert cook("Your own parts")["run"].spec.geometry.stride == 4


def test_a_sed_head(cook):
    names = cook("A SED head")
    torch.manual_seed(0)
    untrained = names["Sed"](8)
    model = kitlib.load_model(names["run"].folder, model=names["Sed"])
    assert 0 < (model.attention.weight - untrained.attention.weight).abs().max() < 0.05


def test_a_borrowed_checkpoint(cook, demo, work):
    theirs = timm.create_model("theirs", in_chans=1, num_classes=206).state_dict()
    torch.save({"state_dict": {f"model.encoder.{key}": value for key, value in theirs.items()}}, work / "theirs.ckpt")
    names = cook("A borrowed checkpoint", TINY.replace(learning_rate=1e-6))
    model = kitlib.load_model(names["run"].folder, model=names["Borrowed"])
    for key, weight in model.backbone.named_parameters():
        assert key.startswith("classifier") or torch.allclose(weight, theirs[key], atol=1e-4)
    assert ANY_FOCAL in names["run"].seen


def test_label_smoothing(cook):
    names = cook("Label smoothing")
    best = torch.tensor([[0.975, 0.025]]).logit().requires_grad_()
    names["smoothed_bce"](best, torch.tensor([[1.0, 0.0]])).backward()
    assert best.grad.abs().max() < 1e-6 and list(names["run"].info["custom"]) == ["loss"]


def test_a_rating_filter(cook, demo, trained):
    poor = set(demo.recordings["id"][demo.recordings["rating"] <= 2])
    unfiltered = kitlib.Run.open(trained / "runs/first").seen & set(demo.recordings["id"])
    assert cook("A rating filter")["run"].seen & unfiltered == unfiltered - poor != unfiltered


def test_soft_auc_five_rounds_and_a_specialist(cook):
    names = cook("Soft AUC, five rounds and a specialist")
    teachers = ["teacher", *(f"round{number}-0" for number in range(1, 5))]
    assert [run.info["teachers"] for run in names["students"]] == [[name] for name in teachers]
    assert names["specialist"].spec.classes == ["0123", "47158son01"]
    assert list(names["blend"].table().index) == ["round5", "specialist"] and names["blend"].report["score"]

    targets = torch.eye(4).repeat(2, 1)
    logits = (1 - 2 * targets).requires_grad_()
    optimizer = torch.optim.SGD([logits], 10)
    for _ in range(3):
        optimizer.zero_grad()
        (names["soft_auc_and_bce"](logits, targets) - 0.25 * losses.bce(logits, targets).mean()).backward()
        optimizer.step()
    assert macro_auc(targets.numpy() > 0, logits.detach().numpy()) == 1  # by the soft AUC alone


def test_thresholded_pseudo_labels(cook, demo, trained, work):
    shutil.copytree(trained / "runs/first", work / "runs/first")
    names = cook("Thresholded pseudo-labels")
    raw = names["labels"].for_fold(0).targets
    stored = PseudoLabels.load(names["folder"], demo.classes).for_fold(0).targets
    kept = raw.max(axis=1) >= 0.5
    assert 0 < kept.mean() < 1 and np.isnan(stored[~kept]).all()
    np.testing.assert_array_equal(stored[kept], raw[kept] * (raw[kept].astype(float) >= 0.1))
    assert names["run"].info["teachers"] == ["first"] and np.isfinite(names["run"].history["train_loss"]).all()


@pytest.fixture
def blended(demo, trained, work, cook):
    """The out-of-fold predictions and the weights of a blend of two, which is stored in `work`."""
    shutil.copytree(trained, work, dirs_exist_ok=True)
    weights = {"first": 2, "second": 1}
    oof = kitlib.predict_oof(demo, kitlib.find_runs(work), work, members=list(weights))
    kitlib.search(oof, weights=weights, rule={"prior": 0, "combine": "logit"}).save(work / "blend.json")
    return oof, weights


def test_a_second_stage_scores_no_file_with_its_own_labels(cook, blended, monkeypatch):
    fits = cook("A second stage")["FITS"]
    out_of_fold = kitlib.out_of_fold
    changed = min(fits)

    def with_wrong_labels(*arguments):
        result = out_of_fold(*arguments)
        result.truth.loc[result.truth["file"] == changed, result.truth.columns[4:]] ^= 1
        return result

    monkeypatch.setattr(kitlib, "out_of_fold", with_wrong_labels)
    refits = cook("A second stage")["FITS"]
    assert len(fits) == 4 and [file for file in fits if fits[file] == refits[file]] == [changed]


def test_a_second_stage_submits_what_the_search_scored(cook, demo, blended, work, tmp_path, monkeypatch):
    oof, weights = blended
    source = cook("A second stage")["postprocess"]
    judged = mock.Mock(wraps=search.score_by_halves)
    monkeypatch.setattr(search, "score_by_halves", judged)
    blend = kitlib.search(oof, weights=weights, rule={"prior": 0, "combine": "logit"}, postprocess=source)
    kitlib.pack(blend, kitlib.find_runs(work), work / "bundle")
    data = shutil.copytree(demo.folder, tmp_path / "data")
    step = from_source(source)
    kitlib.write_submission(work / "bundle", data, tmp_path / "dry.csv", postprocess=step)
    for path in oof.files["path"]:
        shutil.copy(path, data / "test_soundscapes")

    def submit():
        return kitlib.write_submission(work / "bundle", data, tmp_path / "out.csv", postprocess=step)[demo.classes]

    np.testing.assert_allclose(submit(), judged.call_args.args[1], atol=1e-4)
    assert not np.allclose(submit(), oof.answer(blend), atol=0.05)

    score_in_time = offline.score_in_time
    monkeypatch.setattr(
        offline, "score_in_time", lambda files, _, *rest, **more: score_in_time(files, 1, *rest, **more)
    )
    alone = dataclasses.replace(blend, members=blend.members[:1], stages=blend.stages[:1])
    pd.testing.assert_frame_equal(submit(), oof.table(oof.answer(alone))[demo.classes], atol=1e-4)


def test_the_trackers_get_each_validation(cook, monkeypatch):
    tracker = mock.Mock()
    for module in ("torch.utils.tensorboard", "wandb"):
        monkeypatch.setitem(sys.modules, module, tracker)
    row = cook("TensorBoard and W&B")["run"].info["history"][-1]
    tracker.SummaryWriter().add_scalar.assert_any_call("train_loss", row["train_loss"], 4)
    tracker.init().log.assert_called_once_with(row, 4)
