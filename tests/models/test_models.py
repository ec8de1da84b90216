import copy
from typing import get_args

import numpy as np
import pytest
import torch
from torch import nn

import kitlib
from kitlib import KitError
from kitlib.export.geometry import measure_geometry
from kitlib.export.to_onnx import export
from kitlib.files.audio import read_excerpt
from kitlib.inference.chunks import compute_timelines
from kitlib.inference.network import Network
from kitlib.models.frontend import FrontEnd
from kitlib.models.pooling import Pooling
from kitlib.recipes import RECIPES, Recipe
from kitlib.training.losses import bce
from kitlib.training.speed import tune_for_cpu

RATE = 32000
# recipe: parameters with 397 classes, (receptive field, stride, padding), rows, logits for 30 s
PAPER = {
    "vanilla": (3_737_037, (103, 9, 0), 1, 222),
    "resnet": (3_869_517, (119, 9, 0), 1, 220),
    "cnn14": (77_983_565, (284, 32, 126), 2, 93),
    "resnet38": (71_013_197, (636, 32, 302), 2, 93),
}


def tone(hz, seconds=1.0):
    return torch.sin(2 * torch.pi * hz * torch.arange(int(seconds * RATE)) / RATE)


def noise(*shape):
    return 0.05 * torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def front_end(rescale=None, **settings):
    return FrontEnd(Recipe(n_fft=1024, hop=320, bands=64, fmin=50, fmax=14_000, **settings), rescale)


@pytest.mark.parametrize("name", PAPER)
def test_the_papers_sizes(name):
    parameters, _, rows, steps = PAPER[name]
    model = kitlib.build_model(name, 397, pretrained=False).eval()
    band_norm = 128 * (name in ("cnn14", "resnet38"))  # the PANNs figures include theirs
    assert sum(p.numel() for p in model.predictor.parameters()) + band_norm == parameters
    image = model.frontend.mel(noise(1, 30 * RATE))[:, None]
    assert model.predictor.to("meta")(image.to("meta")).shape == (1, 397, rows, steps)


def as_energy_detector(predictor):
    """Make every layer an average, so that the output follows the energy in the receptive field."""
    for module in predictor.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.constant_(module.weight, 1 / module.weight[0].numel())
            if module.bias is not None:
                nn.init.zeros_(module.bias)
        elif isinstance(module, nn.BatchNorm2d):
            module.reset_parameters()


@pytest.mark.parametrize("name", [*PAPER, "demo", "b0"])
def test_measured_geometry_puts_a_planted_call_in_its_window(name, tmp_path):
    recipe = kitlib.get_recipe(name, median="on")
    model = kitlib.build_model(recipe, 2, pretrained=False).eval()
    as_energy_detector(model.predictor)
    nn.init.constant_(model.frontend.band_norm.weight, 1e-3 if name == "resnet38" else 1)  # its 16 sums double
    spec = export(model, recipe, ["a", "b"], tmp_path, noise(2 * RATE).numpy())
    samples = noise(15 * RATE).numpy() / 50
    samples[int(8.3 * RATE) : int(8.7 * RATE)] *= 300
    timeline = compute_timelines([Network(tmp_path / "model.onnx", spec)], [samples])[0]
    assert timeline.times[timeline.logits[:, 0].argmax()] == pytest.approx(8.5, abs=0.75)
    assert timeline.pool(np.arange(3) * 5.0, np.arange(1, 4) * 5.0).logits[:, 0].argmax() == 1
    if name in PAPER:
        assert spec.geometry == PAPER[name][1]
        first, step = {"vanilla": (24050, 4113), "resnet": (27706, 4113)}.get(name, (5472, 10240))
        assert np.unique(timeline.times)[:2] * RATE == pytest.approx([first, first + step], abs=1)


@pytest.mark.parametrize(
    ("name", "geometry"),
    [("resnet18", (435, 32, 217)), ("mobilenetv3_small_100", (639, 32, 319)), ("convnextv2_atto", (1136, 32, 552))],
)
def test_other_timm_backbones_are_measured(name, geometry):
    model = kitlib.build_model(kitlib.get_recipe("b0", predictor=name, bands=32), 3, pretrained=False)
    assert measure_geometry(model.predictor, 32) == geometry


@pytest.mark.parametrize("name", ["demo", "b0", "cpu", "gpu"])
def test_the_model_contract(name):
    model = kitlib.build_model(name, 5, pretrained=False)
    assert model(noise(2, RATE)).shape == (2, 5)
    assert model.eval()(torch.zeros(1, 2 * RATE)).isfinite().all()


def test_what_cannot_be_built_says_why():
    for overrides, message in [
        ({"predictor": "vit_tiny_patch16_224"}, "any length|not convolutional"),
        ({"predictor": "resnet81"}, "Did you mean 'resnet"),
        ({"predictor": "vanilla", "bands": 64}, "at least 79 bands"),
        ({"predictor": "densenet121", "drop_path": 0.1}, "no stochastic depth. Set drop_path=0"),
    ]:
        with pytest.raises(KitError, match=message):
            kitlib.build_model(kitlib.get_recipe("b0", **overrides), 3, pretrained=False)
    with pytest.raises(KitError, match="no pretrained weights for vanilla"):
        kitlib.build_model("vanilla", 3, pretrained=True)
    with pytest.raises(KitError, match="timm model .* cannot be had.*pretrained weights"):
        kitlib.build_model(kitlib.get_recipe("b0", predictor="resnet18.no_such_weights"), 3)


def test_efficientvit_gets_stochastic_depth_and_is_exported(tmp_path):
    torch.manual_seed(0)
    recipe = kitlib.get_recipe("b0", predictor="efficientvit_b0", pretrained=False, bands=32, dropout=0)
    plain, dropping = (kitlib.build_model(recipe, 2, drop_path=rate) for rate in (0, 0.5))
    dropping.load_state_dict(plain.state_dict())
    waves = noise(4, RATE)
    assert torch.equal(plain.eval()(waves), dropping.eval()(waves))
    assert not torch.equal(plain.train()(waves), dropping.train()(waves))
    geometry = measure_geometry(dropping.predictor, 32)
    assert geometry.stride == 32 and geometry.receptive_field == 2 * geometry.padding + 1
    export(dropping, recipe, ["a", "b"], tmp_path, noise(3 * RATE).numpy())  # checks its own logits


def test_recipes_are_validated():
    for name, overrides, message in [
        ("vanila", {}, "Did you mean 'vanilla'"),
        ("cpu", {"learnig_rate": 1}, "Did you mean 'learning_rate'"),
        ("cpu", {"loss": "focl"}, "Did you mean 'focal'"),
        ("cpu", {"mixup": 2}, "mixup must be a number from 0 to 1"),
        ("cpu", {"steps": 1.5}, "whole number"),
        ("cpu", {"predictor": "tiny", "stages": 4}, "stages does nothing.*timm"),
        ("gpu", {"predictor": "cnn14", "drop_path": 0.15}, "drop_path does nothing.*timm"),
        ("cpu", {"radius_km": 60}, "need a place"),
    ]:
        with pytest.raises(KitError, match=message):
            kitlib.get_recipe(name, **overrides)
    assert kitlib.get_recipe("b0", median=False, learning_rate="1e-3") == RECIPES["b0"].replace(median="off")


@pytest.mark.parametrize("name", PAPER)
def test_torch_and_numpy_make_the_same_mel(name):
    features, waves = RECIPES[name].spectrogram, noise(1, RATE) + tone(3000)
    mel = features(waves[0].numpy())
    np.testing.assert_allclose(FrontEnd(RECIPES[name]).mel(waves)[0], mel, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(features.filters.sum(axis=1), 1, rtol=1e-5)
    low, high, at = (1127 * np.log1p(hz / 700) for hz in (features.fmin, features.fmax, 3000))
    assert mel.mean(axis=1).argmax() == round((at - low) / (high - low) * (features.bands + 1)) - 1


def test_compression_and_median():
    mel = torch.tensor([[[1.0, 4, 9, 100], [16, 16, 25, 36]]])
    assert front_end(median="off").denoise(mel).tolist() == [[[1, 2, 3, 10], [4, 4, 5, 6]]]
    assert front_end(median="on").denoise(mel).tolist() == [[[-1, 0, 1, 8], [0, 0, 1, 2]]]
    assert front_end(median="offset").denoise(mel).tolist() == [[[1, 2, 3, 10], [2, 2, 3, 4]]]
    decibels = front_end(compression="log", compression_a=5, median="off", rescale=(9.2, -126)).denoise(mel)
    torch.testing.assert_close(decibels, 9.2 * torch.log1p(1e5 * mel) - 126)


@pytest.mark.parametrize("compression", ["power", "log"])
def test_the_compression_learns_even_from_silence(compression):
    frontend = front_end(compression=compression)
    frontend(frontend.mel(torch.stack([tone(2000) * noise(RATE), torch.zeros(RATE)]))).pow(3).mean().backward()
    assert frontend.a.grad.isfinite() and frontend.a.grad != 0


def test_the_front_end_stays_in_float32_under_mixed_precision():
    model, seen = kitlib.build_model("demo", 3), []
    model.frontend.band_norm.register_forward_hook(lambda module, inputs, output: seen.append(output))
    with torch.autocast("cpu", torch.float16):
        logits = model(tone(1000).repeat(2, 1))
    assert seen[0].dtype == logits.dtype == torch.float32 and logits.isfinite().all()


def test_pitch_shift_moves_a_tone_by_up_to_five_percent_per_example():
    torch.manual_seed(0)
    recipe = Recipe(n_fft=4096, hop=4096, bands=256, fmin=2000, fmax=4500, pitch_shift=0.05)
    features = recipe.spectrogram
    waves = tone(3000, 0.2).repeat(64, 1)
    bands = FrontEnd(recipe).mel(waves)[:, :, 0].argmax(1)
    highest, lowest = (features(tone(3000 / factor, 0.2).numpy()).argmax() for factor in (0.95, 1.05))
    assert lowest - 1 <= bands.min() < lowest + 4 and highest - 4 < bands.max() <= highest + 1


def test_magnitude_warping_changes_the_range_and_keeps_the_maximum():
    torch.manual_seed(0)
    mel = torch.tensor([[[0.0, 1e-4, 1.0]]]).repeat(200, 1, 1)
    warped = front_end(compression="log", compression_a=5, median="off", magnitude_warp=0.5).denoise(mel).detach()[:, 0]
    np.testing.assert_allclose(warped[:, 2], np.log1p(1e5), rtol=1e-5)
    exponents = (warped[:, 2] - warped[:, 0]) / np.log(10)
    assert 2.5 <= exponents.min() < 2.7 and 7.3 < exponents.max() <= 7.5


def test_damping_fades_to_at_most_half_and_spares_the_lowest_band():
    torch.manual_seed(0)
    waves = noise(1, 2048).repeat(200, 1)
    gains = (front_end(damping=0.5).mel(waves) / front_end().mel(waves))[:, :, 0]
    assert (gains[:, 0] == 1).all() and (gains.diff() <= 1e-6).all() and 0.5 <= gains.min() < 0.55
    assert (gains[:, -1] < 1).float().mean() == pytest.approx(0.5, abs=0.1)


def test_masks_blank_a_stretch_of_time_and_of_bands():
    torch.manual_seed(0)
    masked = kitlib.build_model("demo", 2, time_mask=0.2, band_mask=0.25).masking(torch.ones(50, 1, 48, 250)) == 0
    assert 40 < masked.all(2).sum(2).max() <= 50 and 9 < masked.all(3).sum(2).max() <= 12


@pytest.mark.parametrize("setting", ["pitch_shift", "magnitude_warp", "damping", "time_mask", "band_mask"])
def test_augmentations_act_in_training_only(setting):
    base = {"dropout": 0, "median": "off" if setting == "damping" else "on"}
    plain, augmented = (kitlib.build_model("demo", 3, **base, **extra) for extra in ({}, {setting: 0.4}))
    augmented.load_state_dict(plain.state_dict())
    waves = noise(8, 5 * RATE)
    assert torch.equal(plain.eval()(waves), augmented.eval()(waves))
    assert not torch.equal(plain.train()(waves), augmented.train()(waves))


def test_multi_sample_dropout_repeats_the_batch_in_training():
    model = kitlib.build_model("vanilla", 3, dropout_samples=8)
    logits = model(noise(2, 2 * RATE))
    assert logits.shape == (16, 3) and not torch.equal(logits[0], logits[2])
    assert model.eval()(noise(2, 2 * RATE)).shape == (2, 3)


def test_log_mean_exp_lies_between_mean_and_max():
    local = torch.tensor([0.0, np.log(3)]).view(1, 1, 1, 2)
    assert Pooling("lme", 1)(local).item() == pytest.approx(np.log(2))
    assert Pooling("lme", 1, sharpness=1e-2)(local).item() == pytest.approx(np.log(3) / 2, abs=1e-2)
    assert Pooling("lme", 1, sharpness=1e3)(local).item() == pytest.approx(np.log(3), abs=1e-2)
    sizes = [
        sum(p.numel() for p in Pooling("lme", 7, learn=way).parameters()) for way in ("fixed", "learned", "per_species")
    ]
    assert sizes == [0, 1, 7]


@pytest.mark.parametrize("kind", get_args(kitlib.Recipe.__annotations__["pooling"]))
def test_the_exported_timeline_pools_like_the_model(kind, tmp_path):
    torch.manual_seed(0)
    learnt = "per_species" if kind == "lme" else "fixed"
    recipe = kitlib.get_recipe("demo", pooling=kind, learn_sharpness=learnt, bands=64, median="offset")
    model, waves = kitlib.build_model(recipe, 3).eval(), noise(1, 4 * RATE) * tone(1, 4) ** 8
    model.pooling.log_sharpness.data.normal_()
    model.predictor.classifier.weight.data *= 200
    spec = export(model, recipe, list("abc"), tmp_path, waves[0].numpy())
    timeline = compute_timelines([Network(tmp_path / "model.onnx", spec)], [waves[0].numpy()])[0]
    assert timeline.logits.std(axis=0).min() > 0.05
    for line in (timeline, timeline.condensed(1.0)):
        np.testing.assert_allclose(line.pool(np.zeros(1), np.full(1, 5.0)).logits, model(waves).detach(), atol=1e-3)


@pytest.mark.parametrize("name", PAPER)
def test_the_papers_networks_overfit_a_few_real_clips(name, real_data):
    torch.manual_seed(0)
    paths = kitlib.read_competition(real_data / "mini-2026").recordings.drop_duplicates("primary_label")["path"][:3]
    seconds = 1.8 if name in ("vanilla", "resnet") else 0.4
    waves, targets = torch.stack([torch.tensor(read_excerpt(path, 1, seconds)) for path in paths]), torch.eye(3)
    model = kitlib.build_model(name, 3, pretrained=False)
    optimizer = torch.optim.Adam(model.parameters(), 2e-4, fused=True)
    for _ in range(60):
        logits = model(waves)
        if ((logits.sigmoid() - targets).abs() < 0.2).all():
            return
        optimizer.zero_grad()
        bce(logits, targets).mean().backward()
        optimizer.step()
    pytest.fail(f"{name} ends at {logits.sigmoid()}")


def test_speeding_up_keeps_the_outputs_and_the_gradients():
    unvaried = dict.fromkeys(["dropout", "pitch_shift", "time_mask", "band_mask"], 0)
    torch.manual_seed(0)
    plain, waves = kitlib.build_model("cpu", 3, pretrained=False, **unvaried), noise(2, RATE)
    fast = copy.deepcopy(plain)
    tune_for_cpu(fast)
    assert len(set(map(type, fast.modules())) - set(map(type, plain.modules()))) == 1
    logits = [model(waves) for model in (fast, plain)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    sum(logits).sum().backward()
    gradients = [torch.cat([p.grad.flatten() for p in model.predictor.parameters()]) for model in (fast, plain)]
    assert torch.dist(*gradients) < 1e-3 * gradients[1].norm()
