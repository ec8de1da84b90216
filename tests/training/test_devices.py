"""The paths that a GPU takes: on the meta device and on the CPU, and on a real one where there is one."""

import contextlib
import dataclasses
import gc
import itertools
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import run_notebook
from kaggle_standin import write_outside_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kitlib
from kitlib import KitError, cli
from kitlib.experiments.check import advised_echo
from kitlib.experiments.examples import build_dataset
from kitlib.scoring import gpu, load
from kitlib.teachers.teacher import TeacherOutputs
from kitlib.training import loop, losses, speed
from kitlib.training.clips import ClipReader
from kitlib.training.loader import Loader
from kitlib.training.speed import Replayed
from kitlib.training.world import World

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda:0", marks=needs_gpu)]


def loader_of(competition, recipe, work=None):
    return Loader(build_dataset(competition, recipe, 0), recipe, 0, ClipReader([], work_dir=work))


class Weighted(nn.Module):
    def __init__(self, as_buffer=True):
        super().__init__()
        self.weights = nn.Buffer(torch.ones(8)) if as_buffer else torch.ones(8)

    def forward(self, logits, targets):
        return losses.softmax(logits * self.weights, targets)


class OneDevice(TorchDispatchMode):
    """Refuses to mix devices, as a GPU does."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        devices = {part.device for part in tree_leaves([arguments, options]) if torch.is_tensor(part) and part.ndim}
        assert len(devices) < 2, f"{operation} got tensors of two devices"
        return operation(*arguments, **options or {})


def step_on_another_device(demo, tmp_path, monkeypatch, recipe, loss, distilled=False):
    """Meta tensors hold no values, so a host that waits for one fails."""
    loader = loader_of(demo, recipe)
    batch, model = loader.batch(0), kitlib.build_model(recipe, 8)
    if distilled:
        teacher = TeacherOutputs(5, {"a": np.ones((1, 4))}, {}, np.ones(8, bool))
        loader.dataset = dataclasses.replace(loader.dataset, soft_targets=teacher)
        batch = batch._replace(embeddings=torch.ones(2, 4))
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, *rest, **options: autocast("cpu", *rest, **options))
    monkeypatch.setattr(loop, "check_wiring", lambda *_: None)
    monkeypatch.setattr(speed, "half_precision", lambda *_: None)
    trainer = loop.Trainer(model, loader, loss, None, tmp_path / "none", World(0, 1, torch.device("meta")))
    for group in trainer.optimizer.param_groups:
        group["fused"] = False  # there is no such kernel for this device
    with OneDevice():
        return trainer.step(batch)


@pytest.mark.parametrize(
    ("name", "overrides", "distilled"),
    [
        ("gpu", {"predictor": "tiny", "pooling": "attention", "dropout_samples": 2}, True),
        ("cpu", {}, False),
        ("vanilla", {"pitch_shift": 0.05, "damping": 0.5, "noise_rescale": True, "median": "offset"}, False),
        ("cnn14", {"predictor": "tiny", "magnitude_warp": 0.5, "learn_sharpness": "per_species"}, False),
    ],
)
def test_a_step_leaves_no_tensor_behind_and_never_waits_for_one(
    demo, tmp_path, monkeypatch, name, overrides, distilled
):
    recipe = kitlib.get_recipe(name, pretrained=False, batch_size=2, excerpt_s=3, **overrides)
    assert step_on_another_device(demo, tmp_path, monkeypatch, recipe, Weighted(), distilled).device.type == "meta"


def test_a_tensor_that_is_left_behind_would_show(demo, tmp_path, monkeypatch):
    with pytest.raises(AssertionError, match="mul.* two devices"):
        step_on_another_device(demo, tmp_path, monkeypatch, kitlib.get_recipe("demo", batch_size=2), Weighted(False))


@pytest.mark.parametrize("device", DEVICES)
def test_fp16_skips_a_step_that_overflows_and_goes_on(demo, tmp_path, monkeypatch, device):
    monkeypatch.setattr(speed, "half_precision", lambda *_: torch.float16)
    monkeypatch.setattr("kitlib.experiments.launch._device", lambda _: torch.device(device))
    calls = itertools.count()

    def overflowing(logits, targets):
        return losses.bce(logits, targets) * (torch.inf if next(calls) == 3 else 1)

    recipe = kitlib.get_recipe("demo", steps=6, batch_size=2, excerpt_s=1, validation_clips=2, clip_gradients=1)
    run = kitlib.train(demo, recipe, tmp_path / "run", loss=overflowing, processes=1)
    assert run.info["state"] == "finished" and np.isfinite(run.history["train_loss"]).all()
    assert all(values.isfinite().all() for values in kitlib.load_model(run.folder).state_dict().values())


@needs_gpu
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_a_replayed_step_learns_what_a_plain_one_does(demo, tmp_path, monkeypatch, precision):
    monkeypatch.setattr(speed, "half_precision", lambda *_: precision)
    recipe = kitlib.get_recipe("demo", batch_size=4, time_mask=0.2, dropout=0.5, learning_rate=1e-3, schedule="plateau")
    loader, results = loader_of(demo, recipe), []
    for is_replayed in (True, False):
        torch.manual_seed(0)
        model, gpu = kitlib.build_model(recipe, 8), World(0, 1, torch.device("cuda", 0))
        trainer = loop.Trainer(model, loader, losses.bce, None, tmp_path / "none", gpu)
        assert trainer.learner.shape == (4, 160_000)
        trainer.learner = trainer.learner if is_replayed else trainer.model
        results.append(torch.stack([trainer.step(loader.batch(step % 2)) for step in range(12)]))
        assert model.frontend.band_norm.num_batches_tracked == 12
    torch.testing.assert_close(*results, rtol=0.01, atol=0)
    assert results[0][-2] < 0.9 * results[0][0]


def test_only_the_forward_pass_is_recorded_in_half_precision_and_the_norms_forget_it(demo, tmp_path, monkeypatch):
    found = []

    def record(module, inputs):
        with module.learner.predictor.classifier.register_forward_hook(lambda *given: found.append(given[-1].dtype)):
            module(*inputs)
        found.append(torch.is_autocast_enabled("cpu"))
        return module

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", record)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)
    monkeypatch.setattr(speed, "half_precision", lambda *_: torch.bfloat16)
    recipe = kitlib.get_recipe("demo", batch_size=2, excerpt_s=1)
    model, loader = kitlib.build_model(recipe, 8), loader_of(demo, recipe)
    trainer = loop.Trainer(model, loader, losses.bce, None, tmp_path / "none", World(0, 1, torch.device("cpu")))
    trainer.learner = trainer._recorded(model)
    assert found == [torch.bfloat16, False] and trainer.step(loader.batch(0)).isfinite()
    assert model.frontend.band_norm.num_batches_tracked == 1 and not torch.is_autocast_enabled("cpu")


@needs_gpu
def test_a_student_learns_and_resumes_on_a_gpu(demo, trained, tmp_path):
    recipe = kitlib.get_recipe("demo", steps=120, validate_every=20, average_weights=0.9, echo=2)
    options = {"teacher": trained / "runs/first", "processes": 1}
    whole = kitlib.train(demo, recipe, tmp_path / "whole", **options)
    assert kitlib.train(demo, recipe, tmp_path / "parts", max_minutes=1e-6, **options).info["steps"] == 1
    train_loss = kitlib.train(demo, recipe, tmp_path / "parts", **options).history["train_loss"].to_numpy()
    np.testing.assert_allclose(train_loss, whole.history["train_loss"], rtol=0.02)
    assert train_loss[-1] < 0.7 * train_loss[0]


@needs_gpu
def test_a_network_that_waits_for_the_gpu_is_not_replayed():
    class Asking(nn.Linear):
        def forward(self, values):
            return super().forward(values) * (values.sum().item() > 0)

    ones = torch.ones(1, 2, device="cuda")
    replayed = Replayed(Asking(2, 2).cuda(), (ones,), torch.autocast("cuda", enabled=False))
    assert replayed(ones).all() and not replayed(-ones).any()


@needs_gpu
def test_two_processes_stay_equal_while_they_replay(demo, tmp_path):
    """They share one GPU, which NCCL refuses, so gloo joins them."""
    torch.multiprocessing.spawn(replay_beside_another, (demo, tmp_path), 2)
    torch.testing.assert_close(*(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)


def replay_beside_another(rank, demo, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    recipe, world = kitlib.get_recipe("demo", batch_size=4), World(rank, 2, torch.device("cuda", 0))
    model, loader = kitlib.build_model(recipe, 8), loader_of(demo, recipe)
    trainer, before = loop.Trainer(model, loader, losses.bce, None, folder / "none", world), model.predictor.classifier
    before = before.weight.clone()
    for step in range(4):
        trainer.step(loader.batch(step, rank, 2))
    assert trainer.learner.module.shape and not model.predictor.classifier.weight.equal(before)
    torch.save(dict(model.named_parameters()), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_reading_processes_give_the_same_batches_and_share_what_they_find(demo, tmp_path):
    recordings = demo.recordings[:8].assign(path=[str(tmp_path / "gone.ogg"), *demo.recordings["path"][1:8]])
    competition, recipe = (
        dataclasses.replace(demo, recordings=recordings),
        kitlib.get_recipe("demo", batch_size=8, echo=3),
    )
    forked, alone = loader_of(competition, recipe, tmp_path), loader_of(competition, recipe)
    with contextlib.closing(forked.batches(5, 2, rank=1, world_size=2)) as batches:
        for step, batch in zip(range(5, 29), batches):
            torch.testing.assert_close(batch, alone.batch(step, 1, 2), rtol=0, atol=0, equal_nan=True)
    assert forked.reader.unreadable == {str(tmp_path / "gone.ogg"): "no such file"}
    assert (forked._is_made >= alone._is_made).all() and alone._is_made.any()

    gone = dataclasses.replace(demo, recordings=recordings[:1])
    with pytest.raises(KitError, match="^Hardly any of these files can be read: .*gone.ogg"):
        next(loader_of(gone, recipe).batches(0, 2))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["first", "second"])
def test_pytorch_scores_and_embeds_as_onnx_runtime_does(demo, trained, tmp_path, monkeypatch, device, name):
    run, paths = shutil.copytree(trained / "runs" / name, tmp_path / name), demo.soundscapes["path"][0]
    monkeypatch.setattr(gpu, "current_gpu", lambda: "")
    expected = [kitlib.predict(run, paths), kitlib.embed(run, paths)]
    sizes, call = [], load.BatchedModel.run_batch
    monkeypatch.setattr(load.BatchedModel, "run_batch", lambda own, mels: sizes.append(len(mels)) or call(own, mels))
    monkeypatch.setattr(gpu, "current_gpu", lambda: device)
    for table, wanted in zip([kitlib.predict(run, paths), kitlib.embed(run, paths)], expected):
        np.testing.assert_allclose(table.iloc[:, 1:], wanted.iloc[:, 1:], atol=2e-3, rtol=2e-3)
    assert max(sizes) >= 10 and sum(sizes) >= 2 * 12


@pytest.mark.parametrize("fault", [lambda *_: torch.ones(2) + torch.ones(3), lambda _, mels: [mels[:, None]] * 2])
def test_a_gpu_that_fails_or_disagrees_is_not_used(demo, trained, monkeypatch, capsys, fault):
    run, path = trained / "runs" / "first", demo.recordings["path"][0]
    monkeypatch.setattr(gpu, "current_gpu", lambda: "")
    expected = kitlib.predict(run, path)
    monkeypatch.setattr(gpu, "current_gpu", lambda: "cpu")
    monkeypatch.setattr(load.BatchedModel, "run_batch", fault)
    assert kitlib.predict(run, path).equals(expected) and "is scored on the CPU" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["", "needs onnxruntime-gpu", "did not start", "Not equal"])
def test_an_outside_model_runs_on_the_gpu_or_says_why_not(demo, tmp_path, monkeypatch, capsys, fault):
    windows_on_gpu = []

    class Session(onnxruntime.InferenceSession):
        """It runs on the CPU, whatever it is asked for."""

        def __init__(self, *arguments, providers):
            super().__init__(*arguments, providers=providers[-1:])
            self.is_on_gpu = len(providers) > 1 and fault != "did not start"

        def get_providers(self):
            return [gpu.CUDA] * self.is_on_gpu

        def run(self, *arguments):
            windows_on_gpu.append(self.is_on_gpu)
            return [output + (self.is_on_gpu and fault == "Not equal") for output in super().run(*arguments)]

    model = write_outside_model(tmp_path / "model", len(demo.classes))
    columns = {name: column for column, name in enumerate(demo.classes)}
    run = kitlib.import_onnx(model, demo, tmp_path / "run", class_map=columns, rate=160, window_s=5)
    monkeypatch.setattr(gpu, "current_gpu", lambda: "")
    expected = kitlib.predict(run.folder, demo.recordings["path"][0])
    gc.collect()  # sessions are shared while they live
    monkeypatch.setattr(gpu, "current_gpu", lambda: "cuda:0")
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    if fault != "needs onnxruntime-gpu":
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [gpu.CUDA, "CPUExecutionProvider"])
    assert kitlib.predict(run.folder, demo.recordings["path"][0]).equals(expected)
    assert windows_on_gpu[-1] == (not fault)
    assert fault in capsys.readouterr().err


@pytest.mark.parametrize(("echo", "waiting", "advised"), [(1, 0.08, 1), (1, 0.3, 2), (2, 0.5, 4), (4, 0, 4)])
def test_the_check_advises_the_echo_that_ends_the_waiting(echo, waiting, advised):
    assert advised_echo(echo, waiting) == advised


def test_the_check_tries_every_device(demo, tmp_path):
    options = {"data_dir": demo.folder, "recipe": "demo", "overrides": {"taxa": "Aves"}, "seconds": 0.2}
    shown = run_notebook("notebooks/10_check.ipynb", tmp_path, **options)
    assert shown.count(" yes") == 1 + torch.cuda.is_available() and "hours for 400 steps" in shown
    assert not list((tmp_path / "work").iterdir())
    with pytest.raises(SystemExit, match="A probe trains no network"):
        cli.main(["check", "--recipe", "probe"])
