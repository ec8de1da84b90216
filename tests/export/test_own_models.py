"""A user's own model or predictor, from its module to a timeline."""

import numpy as np
import own_models
import pytest
import torch
from torch import nn

import kitlib
from kitlib import KitError
from kitlib.export.stand_ins import StandIns
from kitlib.export.to_onnx import export
from kitlib.files.audio import RATE, trial_noise
from kitlib.inference.chunks import compute_timelines
from kitlib.inference.network import Network

CLASSES = list("abcde")
SHORT = kitlib.get_recipe("demo", excerpt_s=1)


def chirps(count, seconds):
    """Unlike the noise that the export is tried on."""
    time = torch.arange(round(seconds * RATE)) / RATE
    rates = torch.linspace(1000, 5000, count)[:, None]
    return 0.3 * torch.sin(rates * time**2 * 6) * time + torch.from_numpy(trial_noise(len(time))) / 10


def exported(model, folder):
    spec = export(model, model.recipe, CLASSES[: model.n_classes], folder, trial_noise(RATE))
    return Network(folder / "model.onnx", spec)


@pytest.mark.parametrize("make", own_models.MODELS)
def test_the_export_gives_pytorchs_logits_and_features(make, tmp_path):
    torch.manual_seed(0)
    model, waves = kitlib.build_model(SHORT, 5, model=make), chirps(3, 1)
    with torch.no_grad():
        for _ in range(30):  # so that the norms fit the sound, and the logits depend on it
            model(waves)
        logits, features = model.eval().logits_and_features(waves)
    network = exported(model, tmp_path)
    embedder = Network(network.path, network.spec.as_embedder())
    scores, embeddings = compute_timelines([network, embedder], [waves.flatten().numpy()])
    assert logits.std(0).max() > 1e-3 and features.shape[1] > 5
    np.testing.assert_allclose(scores.logits, logits, atol=1e-4, rtol=1e-3)
    np.testing.assert_allclose(embeddings.logits, features, atol=1e-3, rtol=1e-3)
    assert b"own_models.py" not in network.path.read_bytes()  # nor the lines of source that come with that name


@pytest.mark.parametrize("make", own_models.MODELS)
def test_a_loud_spectrogram_does_not_overflow_in_half_precision(make):
    torch.manual_seed(0)
    model = kitlib.build_model(SHORT, 5, model=make)
    waves = torch.sin(torch.arange(RATE) * torch.tensor([[0.2], [0.5]])) * 8
    if make is not own_models.Lstm:  # a CPU has no LSTM in float16
        with torch.autocast("cpu", torch.float16):
            logits = model(waves)
        assert logits.dtype == torch.float32 and logits.isfinite().all()


def test_the_backbone_does_run_in_half_precision():
    model, seen = kitlib.build_model(SHORT, 5, model=own_models.Sed), []
    model.network.encoder.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0].dtype, output.dtype]))
    with torch.autocast("cpu", torch.bfloat16):
        model(chirps(2, 1))
    assert seen == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("n_fft", [2048, 1486, 400, 251, 64])
@pytest.mark.parametrize("options", [{}, {"center": False, "hop_length": 333}, {"win_length": 51, "normalized": True}])
def test_the_stand_ins_give_torchs_spectrum(n_fft, options):
    waves, window = torch.randn(2, 5000), torch.rand(options.get("win_length", n_fft))

    def spectra():
        stft = torch.stft(waves, n_fft, window=window, return_complex=True, **options)
        return stft, torch.fft.rfft(waves.view(2, 1000, 5), n_fft, dim=1, norm="ortho")

    with StandIns():
        ours = spectra()
    torch.testing.assert_close(ours, spectra(), atol=1e-4, rtol=1e-4)


class FirstAndLast(nn.Module):
    """Its logits are the first and the last sample that it hears."""

    def __init__(self, n_classes):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, waves):
        return self.gain * waves[:, [0, -1]]


@pytest.mark.parametrize(
    ("excerpt_s", "length_s", "heard"),
    [
        (5, 13, [(0, 5), (5, 10), (8, 13)]),
        (10, 20, [(0, 10), (2.5, 12.5), (7.5, 17.5), (10, 20)]),
        (20, 30, [(0, 20), (0, 20), (2.5, 22.5), (7.5, 27.5), (10, 30), (10, 30)]),
        (3, 11, [(2, 5), (7, 10), (8, 11)]),  # the later of a row's two windows scores higher
        (10, 8, [(0, 2), (0, 2)]),  # looped, as in training
    ],
)
def test_each_row_is_scored_on_an_excerpt_around_it(excerpt_s, length_s, heard, tmp_path):
    network = exported(kitlib.build_model(SHORT, 2, model=FirstAndLast, excerpt_s=excerpt_s), tmp_path)
    clock, starts = np.arange(length_s * RATE, dtype=np.float32) / RATE, 5.0 * np.arange(len(heard))
    for blocks in (1, 17):
        timeline = compute_timelines([network], np.array_split(clock, blocks), 5)[0]
        np.testing.assert_allclose(timeline.pool(starts, starts + 5).logits, heard, atol=1e-3)


def changed(change):
    class Changed(own_models.Framewise):
        def forward(self, waves):
            return change(super().forward(waves))

    return Changed


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (changed(lambda logits: {"clipwise": logits}), "one tensor of logits.* not a dict"),
        (changed(lambda logits: (logits, logits)), "one tensor of logits.* not a tuple"),
        (changed(lambda logits: logits[:, :3]), r"= \(2, 5\), and not \(2, 3\)"),
        (lambda n_classes: nn.Linear(160_000, n_classes), "fails on excerpts of 1 s: RuntimeError"),
        (own_models.Framewise(5), "a class or a function"),
        (changed(lambda logits: torch.from_numpy(logits.numpy())), "cannot be exported to ONNX: .*numpy"),
        (changed(lambda logits: logits if logits.max() > 0 else -logits), "at `.*logits.max.*`: .*data-dependent"),
        (changed(lambda logits: logits + torch.rand_like(logits)), "does not give PyTorch's logits"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_with_the_cause(make, message, tmp_path):
    with pytest.raises(KitError, match=message):
        exported(kitlib.build_model(SHORT, 5, model=make), tmp_path)


def test_a_model_that_keeps_results_of_its_last_training_step_is_exported(tmp_path):
    model = kitlib.build_model(SHORT, 5, model=own_models.Framewise)
    model.network.last_logits = model(chirps(2, 1))
    assert exported(model, tmp_path).spec.kind == "waveform" and model.training


class Head(nn.Module):
    """A predictor: a convolution over all bands, and `over_time` on its (batch, 8, steps)."""

    def __init__(self, bands, outputs):
        super().__init__()
        self.conv = nn.Conv2d(1, 8, (bands, 7), (1, 4), (0, 3))
        self.classifier = nn.Conv1d(8, outputs, 1)

    def over_time(self, frames):
        return self.classifier(frames)

    def forward(self, image):
        frames = self.conv(image).relu()
        return self.over_time(frames.view(len(image), 8, -1))[:, :, None]


class GruHead(Head):
    def __init__(self, bands, outputs):
        super().__init__(bands, outputs)
        self.gru = nn.GRU(8, 8, batch_first=True)

    def over_time(self, frames):
        return self.classifier(self.gru(frames.transpose(1, 2))[0].transpose(1, 2))


class SqueezedHead(Head):
    def __init__(self, bands, outputs):
        super().__init__(bands, outputs)
        self.gate, self.classifier = nn.Linear(8, 8), nn.Linear(8, outputs)

    def over_time(self, frames):
        gated = frames * self.gate(frames.mean(2)).sigmoid()[:, :, None]
        return self.classifier(nn.functional.max_pool1d(gated, 3, 1, 1).transpose(1, 2)).transpose(1, 2)


class TransformerHead(Head):
    def __init__(self, bands, outputs):
        super().__init__(bands, outputs)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def over_time(self, frames):
        return self.classifier(self.layer(frames.transpose(1, 2)).transpose(1, 2))


class SedHead(Head):
    def __init__(self, bands, outputs):
        super().__init__(bands, outputs)
        self.attention = nn.Conv1d(8, outputs, 1)

    def over_time(self, frames):
        return (self.classifier(frames) * self.attention(frames).softmax(2)).sum(2, keepdim=True)


@pytest.mark.parametrize(
    ("predictor", "geometry"),
    [(Head, (7, 4, 3)), (SqueezedHead, (15, 4, 7)), (GruHead, (1, 4, 0)), (TransformerHead, None), (SedHead, None)],
)
@torch.no_grad()
def test_a_predictor_may_have_any_layers(predictor, geometry, tmp_path):
    torch.manual_seed(0)
    model, waves = kitlib.build_model("demo", 5, predictor=predictor).eval(), chirps(1, 5)
    network = exported(model, tmp_path)
    embedder = Network(network.path, network.spec.as_embedder())
    scores, embeddings = compute_timelines([network, embedder], [waves[0].numpy()], 5)
    np.testing.assert_allclose(scores.pool(np.zeros(1), np.full(1, 5.0)).logits, model(waves), atol=1e-3)
    assert embeddings.logits.shape[1] in (8, 16) and model.count_features() == 16
    if geometry:
        assert network.spec.geometry == geometry
