"""Small models in the styles that competitors write: `Make(n_classes)` maps waveforms (batch, samples) to logits."""

import timm
import torch
import torchaudio
from torch import nn
from torch.nn import functional as F
from torchaudio import transforms as T

BANDS = 32


def mel(**options):
    return T.MelSpectrogram(32_000, **{"n_fft": 512, "hop_length": 400, "n_mels": BANDS, "f_min": 100} | options)


class Framewise(nn.Module):
    """A convolution over the (batch, channels, frames) of `image`, the maximum over time, and a linear layer."""

    channels = BANDS

    def __init__(self, n_classes):
        super().__init__()
        self.mel = mel()
        self.conv = nn.Sequential(nn.BatchNorm1d(self.channels), nn.Conv1d(self.channels, 24, 3), nn.ReLU())
        self.head = nn.Linear(24, n_classes)

    def image(self, waves):
        return (self.mel(waves) + 1e-4).log()

    def forward(self, waves):
        return self.head(self.conv(self.image(waves)).amax(2))


class Sed(nn.Module):
    """Decibels, masks, a backbone as numbered layers, and attention over time."""

    backbone = "test_efficientnet"
    spectrogram = {}

    def __init__(self, n_classes):
        super().__init__()
        self.front = nn.Sequential(mel(**self.spectrogram), T.AmplitudeToDB(top_db=80))
        self.norm = nn.BatchNorm1d(self.front[0].n_mels)
        self.mask = T.TimeMasking(8)
        *layers, _pooling, classifier = timm.create_model(self.backbone, in_chans=1).children()
        self.encoder = nn.Sequential(*layers)
        self.logits = nn.Conv1d(classifier.in_features, n_classes, 1)
        self.attention = nn.Conv1d(classifier.in_features, n_classes, 1)

    def forward(self, waves):
        image = self.norm(self.front(waves.unsqueeze(1)).squeeze(1))
        if self.training:
            image = self.mask(image)
        frames = self.encoder(image.unsqueeze(1)).mean(dim=2)
        return torch.sum(self.logits(frames) * torch.softmax(torch.tanh(self.attention(frames)), dim=-1), dim=-1)


class Picture(nn.Module):
    """The spectrogram as a resized colour picture, for a whole timm classifier."""

    def __init__(self, n_classes):
        super().__init__()
        self.mel = mel()
        self.network = timm.create_model("test_vit", img_size=48, num_classes=n_classes)

    def forward(self, waves):
        image = torch.log10(self.mel(waves).clamp_min(1e-6))[:, None]
        image = (image - image.mean((2, 3), keepdim=True)) / (image.std((2, 3), keepdim=True) + 1e-3)
        image = F.interpolate(image, size=(48, 48), mode="bicubic", align_corners=False)
        return self.network(image.expand(-1, 3, -1, -1))


class Antialiased(Framewise):
    def image(self, waves):
        return F.interpolate(super().image(waves)[:, None], (BANDS, 50), mode="bilinear", antialias=True)[:, 0]


class StftByHand(Framewise):
    """A window shorter than the transform, and three spellings of the magnitude."""

    channels = 3 * 60

    def image(self, waves):
        window = torch.hann_window(300, device=waves.device)
        spectrum = torch.stft(waves, 400, 320, 300, window, normalized=True, return_complex=True)[:, 2:62]
        powers = [
            torch.abs(spectrum) ** 2,
            spectrum.real.square() + spectrum.imag.square(),
            torch.view_as_real(spectrum).pow(2).sum(-1),
        ]
        return torch.log1p(100 * torch.cat(powers, 1))


class FftOfFrames(Framewise):
    """Frames of a prime length."""

    channels = 126

    def image(self, waves):
        spectrum = torch.fft.rfft(waves.unfold(-1, 251, 400) * torch.hamming_window(251, device=waves.device))
        return ((spectrum * spectrum.conj()).real + 1e-3).log().mT


class ConvStft(Framewise):
    """The transform as fixed convolutions, as nnAudio and torchlibrosa have it."""

    def __init__(self, n_classes):
        super().__init__(n_classes)
        phases = 2 * torch.pi * torch.arange(1, BANDS + 1)[:, None, None] * torch.arange(128) / 128
        self.register_buffer("cosines", phases.cos() * torch.hann_window(128))
        self.sines = nn.Parameter(phases.sin() * torch.hann_window(128), requires_grad=False)

    def image(self, waves):
        padded = F.pad(waves[:, None], (64, 64), mode="reflect")
        power = F.conv1d(padded, self.cosines, stride=128) ** 2 + F.conv1d(padded, self.sines, stride=128) ** 2
        return 10 * torch.log10(1e4 * power + 1e-10)


class Emphasised(Framewise):
    """The waveform is normalised, pre-emphasised and resampled first."""

    def image(self, waves):
        waves = waves - waves.mean(1, keepdim=True)
        waves = waves / waves.abs().max(dim=1, keepdim=True).values.clamp(min=1e-6)
        waves = torchaudio.functional.preemphasis(waves)
        return super().image(torchaudio.functional.resample(waves, 32_000, 16_000))


class MfccAndDeltas(Framewise):
    channels = 3 * 13

    def __init__(self, n_classes):
        super().__init__(n_classes)
        self.mel = T.MFCC(32_000, 13, log_mels=True, melkwargs={"n_fft": 512, "hop_length": 400, "n_mels": BANDS})
        self.deltas = T.ComputeDeltas()

    def image(self, waves):
        cepstra = self.mel(waves)
        return torch.cat([cepstra, self.deltas(cepstra), torch.diff(cepstra, prepend=cepstra[..., :1])], 1)


class Pcen(Framewise):
    def __init__(self, n_classes):
        super().__init__(n_classes)
        self.mel = mel(n_fft=2048, hop_length=2000, power=1)
        self.gain = nn.Parameter(torch.full((BANDS, 1), 0.9))

    def image(self, waves):
        energy = self.mel(waves)
        smooth = [energy[..., 0]]
        for frame in energy.unbind(-1)[1:]:
            smooth.append(0.9 * smooth[-1] + 0.1 * frame)
        return (energy / (1e-6 + torch.stack(smooth, -1)) ** self.gain + 2).sqrt()


class Denoised(Framewise):
    """Each band less its median, and less a low quantile."""

    channels = 2 * BANDS

    def image(self, waves):
        image = super().image(waves)
        floors = [image.median(dim=2, keepdim=True).values, torch.quantile(image, 0.2, dim=2, keepdim=True)]
        return torch.cat([image - floor for floor in floors], 1)


class KaldiFbank(Framewise):
    """As AST and BEATs begin."""

    def image(self, waves):
        options = {"sample_frequency": 32_000, "num_mel_bins": BANDS, "frame_shift": 20}
        return torch.stack([torchaudio.compliance.kaldi.fbank(wave[None], **options).T for wave in waves])


class Lstm(Framewise):
    def __init__(self, n_classes):
        super().__init__(n_classes)
        self.lstm = nn.LSTM(24, 12, num_layers=2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(24, 24, batch_first=True)

    def forward(self, waves):
        frames, _ = self.lstm(self.conv(self.image(waves)).permute(0, 2, 1))
        return self.head(self.gru(frames)[0]).logsumexp(1)


class Transformer(Framewise):
    def __init__(self, n_classes):
        super().__init__(n_classes)
        self.token = nn.Parameter(torch.randn(1, 1, 24))
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(24, 4, 48, batch_first=True), 2)
        self.norm = nn.RMSNorm(24)

    def forward(self, waves):
        frames = self.conv(self.image(waves)).transpose(1, 2)
        tokens = torch.cat([self.token.expand(len(waves), -1, -1), frames], dim=1)
        return self.head(self.norm(self.encoder(tokens)[:, 0]))


class AdaptivePools(Framewise):
    """To sizes that do not divide the input's, and with a `squeeze` that also drops a batch of one."""

    def forward(self, waves):
        frames = self.conv(F.adaptive_avg_pool2d(self.image(waves)[:, None], (BANDS, 37))[:, 0])
        return self.head(F.adaptive_avg_pool1d(F.adaptive_max_pool1d(frames, 6), 1).squeeze())


class Pieces(Framewise):
    """Half seconds as a batch of their own."""

    def forward(self, waves):
        logits = super().forward(waves.reshape(-1, 16_000))
        return logits.view(waves.shape[0], -1, logits.shape[-1]).topk(2, dim=1).values.mean(1)


class RawWaveform(nn.Sequential):
    def __init__(self, n_classes):
        super().__init__(
            nn.Unflatten(1, (1, -1)),
            nn.Conv1d(1, 8, 64, 16),
            nn.GroupNorm(2, 8),
            nn.GELU(),
            nn.MaxPool1d(8),
            nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 16, 3, dilation=2)),
            nn.AdaptiveMaxPool1d(1),
            nn.Flatten(),
            nn.LazyLinear(n_classes),
        )


MODELS = [Sed, Picture, Antialiased, RawWaveform, Framewise, *Framewise.__subclasses__()[1:]]
