"""What tells runs apart, and settings that either act or are refused."""

import dataclasses
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch import nn

import kitlib
from kitlib import KitError, get_recipe
from kitlib.experiments.examples import build_dataset
from kitlib.experiments.identity import difference
from kitlib.files import audio
from kitlib.files.storage import read_document, write_document
from kitlib.training import loop, speed

BRIEF = get_recipe("demo", steps=2, batch_size=2, validation_clips=2, backgrounds=2)


def test_an_hour_is_not_ten_minutes(trained):
    info = kitlib.Run.open(trained / "runs/first").info
    timed = info | {"recipe": info["recipe"] | {"steps": 0}, "minutes": 10}
    assert difference(timed, timed | {"minutes": 60}) == "max_minutes 10 -> 60"
    assert not difference(timed | {"state": "stopped"}, timed | {"minutes": 60}) and not difference(
        info, info | {"minutes": 60}
    )
    cut_short = info | {"recipe": info["recipe"] | {"steps": 9999, "finish_in_time": True}, "minutes": 1}
    assert difference(cut_short, cut_short | {"minutes": None}) == "max_minutes 1 -> inf"


@pytest.mark.parametrize("recipe", [{"steps": 0}, {"steps": 30_000, "finish_in_time": True}])
def test_a_stored_run_that_the_clock_cut_short_is_known_by_the_time_that_it_took(trained, tmp_path, recipe):
    stored = read_document(trained / "runs/first/run.json")
    stored |= {"recipe": stored["recipe"] | recipe, "train_seconds": 560, "minutes": None}
    write_document(tmp_path / "run.json", stored)
    info = kitlib.Run.open(tmp_path).info
    assert difference(info, info | {"minutes": None}) == "max_minutes 10.1 -> inf"
    assert not difference(info, info | {"minutes": 10})


@pytest.mark.parametrize("max_minutes", [None, 600])
def test_the_end_of_a_kaggle_session_stops_a_run_and_never_shortens_it(demo, tmp_path, monkeypatch, max_minutes):
    recipe, now, step = BRIEF.replace(steps=12, finish_in_time=True), [1.0], loop.Trainer.step

    def slow_step(trainer, batch):
        now[0] += 10
        return step(trainer, batch)

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(loop.Trainer, "step", slow_step)
    whole = kitlib.train(demo, recipe, tmp_path / "whole", max_minutes=max_minutes)
    with monkeypatch.context() as late:
        late.setattr(kitlib.workspace, "minutes_left", lambda: 1)
        stopped = kitlib.train(demo, recipe, tmp_path / "run", max_minutes=max_minutes)
    assert (stopped.info["state"], stopped.info["steps"]) == ("stopped", 4)
    resumed = kitlib.train(demo, recipe, stopped.folder, max_minutes=max_minutes)
    assert (
        (resumed.info["state"], resumed.info["steps"]) == ("finished", 12) == (whole.info["state"], whole.info["steps"])
    )


def test_epochs_count_the_recordings_of_the_fold_and_folds_stay_one_member(demo, tmp_path):
    recipe = get_recipe("demo", epochs=0.5, batch_size=8, validation_clips=2, backgrounds=2)
    runs = [kitlib.train(demo, recipe, tmp_path / f"runs/{fold}", fold=fold) for fold in (0, "all")]
    assert [run.info["steps"] for run in runs] == [4, 5] and runs[0].info["family"] == runs[1].info["family"]


def test_a_second_training_under_one_name_is_refused_and_deletes_nothing(demo, tmp_path):
    script = f"from kitlib.files.storage import *; lock(Path({str(tmp_path)!r}, 'run')).acquire(timeout=0)"

    def meanwhile(row):
        assert b"Timeout" in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr

    run = kitlib.train(demo, BRIEF, tmp_path / "run", callback=meanwhile)
    holding = f"from kitlib.files.storage import *; held = lock(Path({str(run.folder)!r}))"
    holding += "; held.acquire(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", holding], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(KitError, match="Another process is training"):
            kitlib.train(demo, BRIEF, run.folder)
        other.communicate(b"\n")
    assert kitlib.train(demo, BRIEF, run.folder).info == run.info


def test_outside_weights_declare_what_they_saw(demo, trained, tmp_path):
    file = tmp_path / "theirs.pt"
    torch.save(kitlib.load_model(trained / "runs/first").state_dict(), file)
    site = demo.soundscapes["file"][demo.soundscapes["site"] == "S02"].iloc[0]
    for seen, files in [([], 3), (["focal", site], 0)]:  # the second call only adds the declaration
        run = kitlib.train(demo, BRIEF, tmp_path / "run", weights=file, weights_seen=seen)
        assert len(kitlib.predict_oof(demo, [run], tmp_path).files) == files


def test_a_copy_of_a_runs_weights_knows_what_it_saw(demo, trained, tmp_path, capsys):
    copy = shutil.copy(trained / "runs/first/model.safetensors", tmp_path / "best.safetensors")
    assert kitlib.train(demo, BRIEF, tmp_path / "run", fold=1, weights=copy).seen > kitlib.find_runs(trained)[0].seen
    assert "Nothing can score this run" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("vanilla", {"stages": 2}),
        ("cnn14", {"drop_path": 0.1}),
        ("cpu", {"pooling": "max", "sharpness": 2}),
        ("cpu", {"dropout": 0, "dropout_samples": 4}),
        ("cpu", {"patience": 3}),
        ("cpu", {"noise_mix": 0, "site_noise": 0.5}),
        ("cpu", {"noise_rescale": True}),
        ("probe", {"bands": 64}),
        ("probe", {"steps": 400}),
        ("cpu", {"epochs": 3, "steps": 50}),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(name, overrides):
    with pytest.raises(KitError, match=f"{list(overrides)[-1]} does nothing"):
        get_recipe(name, **overrides)


def test_settings_that_need_data_or_the_kits_predictor_are_refused_without(demo, tmp_path):
    with_calls = dataclasses.replace(demo, windows=demo.windows[demo.windows["labels"].map(len) > 0])
    with pytest.raises(KitError, match="site_noise does nothing here"):
        kitlib.train(with_calls, BRIEF.replace(site_noise=0.5), tmp_path / "run")
    for name, overrides, inputs in [
        ("dropout_samples", {"dropout_samples": 2}, {"predictor": nn.Identity}),
        ("stages", {"predictor": "resnet18", "stages": 2}, {"predictor": nn.Identity}),
        ("pseudo_labels", {}, {"pseudo_labels": tmp_path}),
        ("bands", {"bands": 64}, {"model": nn.Identity}),
        ("noise_dir", {"noise_mix": 0}, {"noise_dir": tmp_path / "none"}),
    ]:
        with pytest.raises(KitError, match=f"{name} does nothing"):
            kitlib.train(demo, BRIEF.replace(**overrides), tmp_path / "run", **inputs)


@pytest.mark.parametrize(
    ("word", "setting"),
    [("n_mels", "bands"), ("backbone", "predictor"), ("LR", "learning_rate"), ("ema", "average_weights")],
)
def test_a_word_of_the_field_finds_its_setting(word, setting):
    with pytest.raises(KitError, match=f"Did you mean '{setting}'"):
        get_recipe("cpu", **{word: 1})


def test_settings_follow_those_that_they_depend_on():
    assert [get_recipe("cpu", predictor="resnet18", **more).stages for more in ({}, {"stages": 4})] == [0, 4]
    assert get_recipe("gpu", predictor="tiny").drop_path == 0
    assert [get_recipe("cpu", excerpt_s=2.5, **more).context_s for more in ({}, {"context_s": 9})] == [2.5, 9]
    assert [get_recipe("cnn14", **change).context_s for change in ({"median": "on"}, {"excerpt_s": 10})] == [30, 600]


def test_the_pseudo_share_is_what_was_asked_without_labelled_windows(demo, trained):
    labels = kitlib.pseudo_label(demo, kitlib.find_runs(trained), ["first"], work_dir=trained)
    unlabelled = dataclasses.replace(demo, windows=demo.windows[:0])
    shares = build_dataset(unlabelled, get_recipe("cpu", pseudo_share=0.25), "all", pseudo=labels).shares
    assert shares == pytest.approx([0.75, 0.25])


def test_the_average_has_the_decay_that_was_asked_from_the_first_step(demo, tmp_path, monkeypatch):
    weights, step = [], loop.Trainer.step

    def watched(trainer, batch):
        loss = step(trainer, batch)
        weights.append(trainer.model.predictor.classifier.bias.detach().cpu().clone().numpy())
        return loss

    monkeypatch.setattr(loop.Trainer, "step", watched)
    run = kitlib.train(demo, BRIEF.replace(steps=5, average_weights=0.8), tmp_path / "run")
    averaged = kitlib.load_model(run.folder).predictor.classifier.bias.detach()
    np.testing.assert_allclose(averaged, np.average(weights, axis=0, weights=0.8 ** np.arange(4, -1, -1)), atol=1e-6)


def test_a_loaded_model_gives_the_exports_probabilities(demo, trained):
    model, path = kitlib.load_model(trained / "runs/first"), demo.recordings["path"][0]
    with torch.no_grad():
        own = model(torch.from_numpy(audio.load(path)[None, :160_000])).sigmoid()[0]
    np.testing.assert_allclose(kitlib.predict(trained / "runs/first", path)[model.classes].iloc[0], own, atol=0.03)


def test_the_callback_gets_every_validation(demo, tmp_path):
    rows = []
    run = kitlib.train(demo, BRIEF.replace(validate_every=1), tmp_path / "run", callback=rows.append)
    assert rows == run.info["history"] and [row["step"] for row in rows] == [1, 2]


def test_one_overflow_under_fp16_costs_a_step_and_not_the_run(demo, tmp_path, monkeypatch):
    calls = iter(range(100))
    monkeypatch.setattr(speed, "half_precision", lambda *_: torch.float16)
    run = kitlib.train(
        demo, BRIEF.replace(steps=6, clip_gradients=1, average_weights=0.5), tmp_path / "run",
        augmentation=lambda waves, targets: (waves * (torch.inf if next(calls) == 4 else 1), targets),
    )  # fmt: skip
    assert run.info["state"] == "finished" and np.isfinite(run.history["validation_loss"]).all()
