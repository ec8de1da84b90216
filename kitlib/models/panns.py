"""Cnn14 and ResNet38 (Kong et al. 2020) as Schlüter 2021 uses them, and their published AudioSet weights.

Layers carry the checkpoints' names. Axes are (frequency, time) here, and (time, frequency) there.
"""

from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kitlib.base.errors import KitError, blaming
from kitlib.files.checkpoints import read_tensors
from kitlib.files.storage import file_digest
from kitlib.models.any_model import AnyModel
from kitlib.models.backbones import Predictor
from kitlib.models.model import PRETRAINED_PARTS


class Published(NamedTuple):
    file: str
    sha256: str
    bins: int  # of its STFT: all that tells the 16 kHz Cnn14 from the 32 kHz one
    rescale: tuple[float, float]  # from ln(1 + 10^5 x) to about its decibels


SOURCE = "https://zenodo.org/records/3987831/files/"
PUBLISHED = {
    "cnn14": Published(
        "Cnn14_16k_mAP=0.438.pth", "e2ee543a27919542c2ea03eabaa70b24dcd4e6c8e05621de6b67a94e4c5058e6", 257, (9.2, -126)
    ),
    "resnet38": Published(
        "ResNet38_mAP=0.434.pth", "39454db77d80e6e482fb1428537d1a65d3bb87d3aa70660fb4d13d5af90b2f97", 513, (9.2, -118)
    ),
}
_DISCARDED = ("spectrogram_extractor.", "logmel_extractor.", "fc1.", "fc_audioset.")


def _convolution(inputs: int, outputs: int, kernel: int = 3) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    nn.init.xavier_uniform_(layer.weight)
    return layer


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1 = _convolution(inputs, outputs)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = _convolution(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))


class _Unit(_Block):
    """A residual unit. One that widens also halves the size, at the start of both paths."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        nn.init.zeros_(self.bn2.weight)
        self.pool = nn.Identity() if inputs == outputs else nn.AvgPool2d(2)
        self.downsample = (
            nn.Identity()
            if inputs == outputs
            else nn.Sequential(nn.AvgPool2d(2), _convolution(inputs, outputs, 1), nn.BatchNorm2d(outputs))
        )

    def forward(self, x: Tensor) -> Tensor:
        main = F.dropout(F.relu(self.bn1(self.conv1(self.pool(x)))), 0.1, self.training)
        return F.relu(self.bn2(self.conv2(main)) + self.downsample(x))


def _halve() -> nn.Module:
    return nn.Sequential(nn.AvgPool2d(2), nn.Dropout(0.2))


def _with_new_head(body: OrderedDict[str, nn.Module], outputs: int, dropout: float) -> Predictor:
    head = nn.Sequential(
        nn.Dropout(dropout),
        nn.Conv2d(2048, 1024, 1, bias=False),
        nn.BatchNorm2d(1024),
        nn.LeakyReLU(0.01),
        nn.Dropout(dropout),
    )
    return Predictor(nn.Sequential(body), head, 1024, outputs)


def cnn14(outputs: int, dropout: float) -> Predictor:
    """Six blocks of two convolutions; 64 bands end as 2 rows."""
    widths = [1, 64, 128, 256, 512, 1024, 2048]
    body = OrderedDict[str, nn.Module]()
    for number in range(1, 7):
        body[f"conv_block{number}"] = _Block(widths[number - 1], widths[number])
        if number < 6:
            body[f"pool{number}"] = _halve()
    return _with_new_head(body, outputs, dropout)


def resnet38(outputs: int, dropout: float) -> Predictor:
    """Sixteen residual units between two blocks; 64 bands end as 2 rows."""
    trunk = OrderedDict[str, nn.Module]()
    for number, (inputs, width, units) in enumerate([(64, 64, 3), (64, 128, 4), (128, 256, 6), (256, 512, 3)], 1):
        trunk[f"layer{number}"] = nn.Sequential(_Unit(inputs, width), *(_Unit(width, width) for _ in range(units - 1)))
    body = OrderedDict[str, nn.Module](
        conv_block1=_Block(1, 64),
        pool1=_halve(),
        resnet=nn.Sequential(trunk),
        pool2=_halve(),
        conv_block_after1=_Block(512, 2048),
    )
    return _with_new_head(body, outputs, dropout)


def download(name: str) -> Path:
    """The published checkpoint, fetched once into torch's cache and checked against its digest."""
    published = PUBLISHED[name]
    path = Path(torch.hub.get_dir(), "checkpoints", published.file)
    if not path.exists() or file_digest(path) != published.sha256:
        url = SOURCE + published.file.replace("=", "%3D")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(path), hash_prefix=published.sha256)
        except (OSError, RuntimeError) as error:
            raise KitError(
                f"The pretrained {name} cannot be had from {url}: {error}. "
                "Give `weights` a local copy, or set pretrained=False for a random start."
            ) from error
    return path


def load(model: AnyModel, source: Path) -> None:
    """Fill the body and the band norm from a published checkpoint, all of which must fit."""
    name = model.recipe.predictor
    theirs = read_tensors(source)
    if len(theirs.get("logmel_extractor.melW", ())) != PUBLISHED[name].bins:
        raise KitError(
            f"{source} is not the checkpoint for {name}, which is {PUBLISHED[name].file}: its front end differs."
        )
    state = {key: tensor for key, tensor in model.state_dict().items() if not key.startswith(PRETRAINED_PARTS)}
    for key, tensor in theirs.items():
        if key.startswith("bn0."):
            state[key.replace("bn0.", "frontend.band_norm.")] = tensor
        elif not key.startswith(_DISCARDED):
            state[f"predictor.body.{key}"] = tensor.transpose(2, 3) if tensor.ndim == 4 else tensor
    with blaming(f"{source} does not fit {name}"):
        model.load_state_dict(state)
