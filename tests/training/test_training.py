import atexit
import dataclasses
import errno
import itertools
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import soundfile
import torch
from torch import nn

import kitlib
from kitlib import KitError
from kitlib.files import audio
from kitlib.inference.run import Run, find_runs
from kitlib.training import losses
from kitlib.training.checkpoint import checkpoint_step
from kitlib.training.loop import Trainer

pytestmark = pytest.mark.usefixtures("without_gpu")

SHORT = {
    "steps": 9,
    "batch_size": 4,
    "validate_every": 3,
    "validation_clips": 4,
    "average_weights": 0.9,
    "time_mask": 0.1,
}
RECIPE = kitlib.get_recipe("demo", **SHORT)


def weights(run):
    return safetensors.torch.load_file(run.folder / "model.safetensors")


def assert_same(run, other):
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=0)
    assert run.info["history"] == other.info["history"]


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


@pytest.fixture(scope="module")
def whole(demo, tmp_path_factory):
    before = listing(demo.folder)
    run = kitlib.train(demo, RECIPE, tmp_path_factory.mktemp("runs") / "run")
    assert listing(demo.folder) == before
    return run


def test_the_demo_is_learnt(trained):
    run = Run.open(trained / "runs" / "first")
    assert run.history["validation_auc"].iloc[-1] > 0.9
    assert run.info["examples_per_second"] > 0 and 0 <= run.info["waiting_share"] < 1


def test_a_finished_run_is_skipped_wherever_its_data_lies_and_another_is_refused(demo, whole, tmp_path):
    before, moved = listing(whole.folder), kitlib.read_competition(shutil.copytree(demo.folder, tmp_path / "moved"))
    assert kitlib.train(moved, RECIPE, whole.folder, max_minutes=1).info == whole.info
    with pytest.raises(KitError, match=r"different run \(mixup 0.5 -> 0.1\)"):
        kitlib.train(demo, RECIPE.replace(mixup=0.1), whole.folder)
    with pytest.raises(KitError, match="seed 0 -> 1"):
        kitlib.train(demo, RECIPE, whole.folder, seed=1)
    Path(moved.recordings["path"][0]).write_bytes(b"another file")
    with pytest.raises(KitError, match="recordings, labels or noise differ"):
        kitlib.train(moved, RECIPE, whole.folder)
    assert listing(whole.folder) == before


def test_a_stopped_run_is_usable_and_resumes_exactly_elsewhere(demo, whole, tmp_path):
    stopped = kitlib.train(demo, RECIPE, tmp_path / "old" / "run", max_minutes=0.001)
    assert (stopped.info["state"], stopped.info["steps"]) == ("stopped", 1) and stopped.network()
    resumed = kitlib.train(demo, RECIPE, tmp_path / "new" / "run", resume_from=[tmp_path / "old"])
    assert_same(resumed, whole)
    assert [run.folder for run in find_runs([tmp_path / "new", tmp_path / "old"])] == [resumed.folder]


def test_resuming_is_exact_after_a_full_disk(demo, whole, tmp_path, monkeypatch):
    save, calls = safetensors.torch.save_file, itertools.count()

    def fill_up(tensors, path, metadata):
        if next(calls) == 1:
            Path(path).write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(tensors, path, metadata)

    monkeypatch.setattr(safetensors.torch, "save_file", fill_up)
    with pytest.raises(KitError, match="No space left"):
        kitlib.train(demo, RECIPE, tmp_path / "run")
    assert checkpoint_step(tmp_path / "run" / "checkpoint.safetensors") == 3
    assert_same(kitlib.train(demo, RECIPE, tmp_path / "run"), whole)


def test_resuming_is_exact_after_a_kill_during_a_save(demo, whole, tmp_path):
    script = f"""
import os, safetensors.torch, torch, kitlib
torch.set_num_threads({torch.get_num_threads()})
save = safetensors.torch.save_file
def die(tensors, path, metadata):
    save(tensors, path, metadata)
    if '"step": 6' in metadata["progress"]:
        os.truncate(path, 999)
        os.kill(os.getpid(), 9)
safetensors.torch.save_file = die
kitlib.train(kitlib.read_competition({str(demo.folder)!r}), kitlib.get_recipe("demo", **{SHORT}), "run")
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGKILL
    assert_same(kitlib.train(demo, RECIPE, tmp_path / "run"), whole)


def test_max_minutes_covers_the_whole_call_on_35000_rows(demo, tmp_path, monkeypatch):
    """On a clock that moves only as files are opened and steps are taken, whatever the machine's speed."""
    rows = demo.recordings.sample(35_000, replace=True, random_state=0).reset_index(drop=True)
    links = [tmp_path / f"{number}.ogg" for number in rows.index]
    for link, path in zip(links, rows["path"]):
        link.symlink_to(path)
    rows = rows.assign(path=list(map(str, links)), id=rows.index.astype(str), author=(rows.index % 500).astype(str))
    now = [1.0]

    def taking(seconds, function):
        def slow(*arguments):
            now[0] += seconds
            return function(*arguments)

        return slow

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(audio, "duration", taking(0.01, audio.duration))
    monkeypatch.setattr(Trainer, "step", taking(2, Trainer.step))
    run = kitlib.train(
        dataclasses.replace(demo, recordings=rows), RECIPE.replace(steps=0), tmp_path / "run", max_minutes=1
    )
    assert run.info["state"] == "finished" and 40 < now[0] - 1 <= 60
    assert run.history["learning_rate"].iloc[-1] < RECIPE.learning_rate / 50


def test_unreadable_files_are_listed_and_skipped(demo, tmp_path):
    competition = kitlib.read_competition(shutil.copytree(demo.folder, tmp_path / "data"))
    paths = [Path(path) for path in competition.recordings["path"]]
    paths[0].write_bytes(b"not audio")
    paths[1].unlink()
    run = kitlib.train(competition, RECIPE, tmp_path / "run")
    assert run.info["state"] == "finished"
    assert "SYN000.ogg: not readable as audio" in str(run) and "SYN001.ogg: no such file" in str(run)
    shutil.rmtree(competition.folder / "train_audio")
    with pytest.raises(KitError, match="no such file"):
        kitlib.train(competition, RECIPE, tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_a_resumed_run_still_lists_the_unreadable_files_of_its_first_part(demo, tmp_path, monkeypatch):
    recordings = demo.recordings.assign(path=[str(tmp_path / "gone.ogg"), *demo.recordings["path"][1:]])
    competition, recipe = dataclasses.replace(demo, recordings=recordings), RECIPE.replace(steps=2, batch_size=2)
    first = kitlib.train(competition, recipe, tmp_path / "run", max_minutes=1e-6).info["unreadable"]
    monkeypatch.setattr("kitlib.training.clips.KEEP_FILES", 0)  # a large set, whose files are opened when drawn
    assert kitlib.train(competition, recipe, tmp_path / "other").info["unreadable"] == {} != first
    assert kitlib.train(competition, recipe, tmp_path / "run").info["unreadable"] == first


def test_bad_arguments_and_foreign_folders_are_refused(demo, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    for folder, options, message in [
        (tmp_path, {}, "is not a run folder"),
        (demo.folder / "run", {}, "inside the data folder"),
        (tmp_path / "run", {"fold": 3}, "fold must be 0 to 2"),
        (tmp_path / "run", {"noise_dir": tmp_path / "none"}, "No audio"),
        (tmp_path / "run", {"weights": tmp_path / "none.pth"}, "do not exist"),
    ]:
        with pytest.raises(KitError, match=message):
            kitlib.train(demo, RECIPE, folder, **options)
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["thesis.txt"]


class TwoHeads(nn.Module):
    def __init__(self, bands, outputs):
        super().__init__()
        self.for_training, self.for_inference = (nn.Conv2d(1, outputs, (bands, 5), (1, 2)) for _ in range(2))

    def forward(self, image):
        return (self.for_training if self.training else self.for_inference)(image)


def test_the_wiring_is_checked_before_training(demo, tmp_path):
    with pytest.raises(KitError, match="no gradient: predictor.for_inference.weight"):
        kitlib.train(demo, RECIPE, tmp_path / "run", predictor=TwoHeads)
    with pytest.raises(KitError, match="first batch is nan"):
        kitlib.train(demo, RECIPE, tmp_path / "run", loss=lambda logits, targets: (-logits.abs()).pow(0.5).mean(1))


def test_a_users_own_parts_train_and_export(demo, tmp_path):
    calls = []

    def augmentation(waves, targets):
        calls.append(len(waves))
        return -waves, targets

    def predictor(bands, outputs):
        return nn.Conv2d(1, outputs, (bands, 5), (1, 2))

    run = kitlib.train(
        demo, RECIPE, tmp_path / "run", predictor=predictor, loss=losses.focal, augmentation=augmentation
    )
    assert run.spec.geometry == (5, 2, 0) and calls.count(4) == 10
    with pytest.raises(KitError, match="different run"):
        kitlib.train(demo, RECIPE, tmp_path / "run", predictor=predictor, loss=losses.bce, augmentation=augmentation)


def test_starting_from_a_run_with_other_classes_and_freezing_it(demo, whole, tmp_path):
    fewer = dataclasses.replace(demo, classes=demo.classes[:2:-1])
    recipe = RECIPE.replace(steps=3, average_weights=0, freeze_steps=3, learning_rate=1e-4)
    run = kitlib.train(fewer, recipe, tmp_path / "run", fold=1, weights=whole.folder)
    before, after = weights(whole), weights(run)
    assert torch.equal(after["predictor.body.0.weight"], before["predictor.body.0.weight"])
    change = after["predictor.classifier.weight"] - before["predictor.classifier.weight"].flip(0)[:5]
    assert 0 < change.abs().max() < 1e-3
    assert run.seen > whole.seen and pd.isna(run.history["validation_loss"]).all()  # its ancestor saw its fold


def test_pretrained_layers_take_their_share_of_the_rate(demo, whole, tmp_path):
    recipe = RECIPE.replace(steps=1, schedule="plateau", average_weights=0, weight_decay=0, pretrained_rate=0.1)
    before, after = weights(whole), weights(kitlib.train(demo, recipe, tmp_path / "run", weights=whole.folder))
    moves = [
        (after[key] - before[key]).abs().max() for key in ("predictor.body.0.weight", "predictor.classifier.weight")
    ]
    assert moves == pytest.approx([5e-4, 5e-3], rel=0.01)  # Adam's first step is the rate


def test_two_processes_stay_equal_see_different_examples_and_resume(demo, tmp_path):
    log = tmp_path / "log"

    class Spy(nn.Conv2d):
        def __init__(self, bands, outputs):
            super().__init__(1, outputs, (bands, 5), (1, 2))

        def forward(self, image):
            if self.training and torch.is_grad_enabled():
                with log.open("a") as file:
                    file.write(f"{torch.distributed.get_rank()},{self.weight.sum().item()},{image.max().item()}\n")
            return super().forward(image)

    def list_threads():
        with (tmp_path / "threads").open("a") as file:
            print(*(path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")), file=file)

    def job():
        atexit.register(list_threads)  # before the kit's, so that it runs after
        kitlib.train(demo, RECIPE, tmp_path / "torchrun", predictor=Spy)

    (tmp_path / "job").write_bytes(cloudpickle.dumps(job))
    (tmp_path / "script.py").write_text(
        "import cloudpickle, pathlib; cloudpickle.loads(pathlib.Path('job').read_bytes())()"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    any_free_port = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*torchrun, *any_free_port, "script.py"], cwd=tmp_path, check=True)
    assert "gloo" not in (tmp_path / "threads").read_text()  # left running, they can abort a finished run
    first, second = (rows.to_numpy()[1:] for _, rows in pd.read_csv(log, header=None).groupby(0))
    assert len(set(first[:, 1])) == 9 and (first[:, 1] == second[:, 1]).all() and (first[:, 2] != second[:, 2]).all()

    assert (
        kitlib.train(demo, RECIPE, tmp_path / "run", processes=2, predictor=Spy, max_minutes=0.001).info["steps"] == 1
    )
    resumed = kitlib.train(demo, RECIPE, tmp_path / "run", processes=2, predictor=Spy)
    torch.testing.assert_close(weights(resumed), weights(Run.open(tmp_path / "torchrun")))


def test_a_runs_weights_file_brings_what_it_saw(demo, whole, tmp_path):
    file = whole.folder / "model.safetensors"
    run = kitlib.train(demo, RECIPE.replace(steps=1), tmp_path / "run", fold=1, weights=file)
    assert run.seen > whole.seen


def test_a_checkpoint_cannot_pass_for_outside_weights(demo, tmp_path):
    stopped = kitlib.train(demo, RECIPE, tmp_path / "stopped", max_minutes=0.001)
    with pytest.raises(KitError, match="checkpoint.safetensors only resumes its own run"):
        kitlib.train(demo, RECIPE, tmp_path / "run", fold=1, weights=stopped.folder / "checkpoint.safetensors")


def test_a_run_sized_by_time_is_not_finished_by_having_none(demo, tmp_path):
    run = kitlib.train(demo, RECIPE.replace(steps=0), tmp_path / "run", max_minutes=0.001)
    assert (run.info["state"], run.info["steps"]) == ("stopped", 1)


def test_rounding_in_empty_bands_does_not_fail_the_export(demo, tmp_path):
    """A loud, pure tone leaves the other bands to each FFT's rounding, which a sensitive network then shows."""
    path = str(tmp_path / "tone.wav")
    soundfile.write(path, 0.9 * np.sin(np.arange(6 * audio.RATE) * 0.2013), audio.RATE, "FLOAT")

    def sensitive(bands, outputs):
        layer = nn.Conv2d(1, outputs, (bands, 5), (1, 2))
        nn.init.normal_(layer.weight, std=0.5)
        return layer

    tones = dataclasses.replace(demo, recordings=demo.recordings.assign(path=path))
    recipe = RECIPE.replace(steps=1, soundscape_share=0, n_fft=4096)
    assert kitlib.train(tones, recipe, tmp_path / "run", fold="all", predictor=sensitive).info["state"] == "finished"
