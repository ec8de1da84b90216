"""The exported networks must give PyTorch's logits for any weights and any length."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import kitlib
from kitlib.export.to_onnx import export
from kitlib.inference.chunks import compute_timelines
from kitlib.inference.network import Network
from kitlib.spectrogram import Spectrogram


def like_trained(recipe):
    """Norms with scales of both signs, and with statistics that keep the activations alive."""
    torch.manual_seed(0)
    model = kitlib.build_model(recipe, 3, pretrained=False)
    for module in model.modules():
        if isinstance(module, nn.GroupNorm | nn.BatchNorm2d):
            module.weight.data.normal_()
            module.bias.data.normal_(0, 0.3)
            module.momentum = 1.0
    model.predictor.classifier.weight.data.normal_(0, 0.05)
    with torch.no_grad():
        model(0.05 * torch.randn(2, 64_000))
    return model.eval()


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("vanilla", {}), ("resnet", {}), ("cpu", {}), ("cpu", {"predictor": "mobilenetv3_small_100", "stages": 0})],
)
@torch.no_grad()
def test_the_export_gives_pytorchs_logits(name, overrides, tmp_path):
    recipe, rng = kitlib.get_recipe(name, **overrides), np.random.default_rng(0)
    model, clip = like_trained(recipe), rng.normal(0, 0.05, 64_000).astype("f4")
    spec = export(model, recipe, list("abc"), tmp_path, clip)
    network, swelling = Network(tmp_path / "model.onnx", spec), rng.normal(0, np.linspace(0, 0.1, 99_999)).astype("f4")
    for samples in (swelling, np.zeros(70_000, "f4")):
        expected = model.local(model.frontend.mel(torch.tensor(samples)[None]))[0][0].permute(2, 1, 0).flatten(0, 1)
        np.testing.assert_allclose(network(spec.features(samples)).logits, expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("n_fft", [1486, 1487, 1024])
@pytest.mark.parametrize("fmax", [9000, 16_000])
def test_any_fft_length_gives_numpys_spectrum(n_fft, fmax):
    features, samples = Spectrogram(n_fft, 300, 40, 50, fmax), np.random.default_rng(n_fft).normal(size=90_000)
    frames = np.lib.stride_tricks.sliding_window_view(samples, n_fft)[::300] * np.hanning(n_fft)
    np.testing.assert_allclose(features(samples), features.filters @ np.abs(np.fft.rfft(frames)).T, rtol=1e-4)


@pytest.mark.parametrize("name", ["demo", "vanilla"])
def test_the_margins_are_wide_enough(name, tmp_path):
    recipe, rng = kitlib.get_recipe(name, margins=True, median="off", excerpt_s=2), np.random.default_rng(0)
    model, samples = like_trained(recipe), rng.normal(0, 0.05, 300_000).astype("f4")
    spec = export(model, recipe, list("abc"), tmp_path, samples)
    networks = [Network(tmp_path / "model.onnx", dataclasses.replace(spec, context_s=s)) for s in (600, 1.01, 2.3)]
    whole, *chunked = compute_timelines(networks, [samples])
    for timeline in chunked:
        np.testing.assert_array_equal(timeline.times, whole.times)
        if name == "demo":  # Vanilla's group norm sees the whole chunk
            np.testing.assert_allclose(timeline.logits, whole.logits, atol=1e-4)
