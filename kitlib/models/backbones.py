"""Local predictors: spectrograms (batch, 1, bands, frames) of any length to logits (batch, outputs, rows, steps)."""

from typing import Any

import timm
import torch
from timm.layers import DropPath
from timm.models.efficientvit_mit import ResidualBlock
from torch import Tensor, nn

from kitlib.base.errors import KitError
from kitlib.recipes import Recipe

_EFFICIENTVIT = ("efficientvit_b", "efficientvit_l")


class Predictor(nn.Module):
    """A `body`, a `head` with dropout, and a 1x1 `classifier`.

    With `dropout_samples` above 1, training repeats the batch that often before the head (multi-sample dropout).
    """

    def __init__(self, body: nn.Module, head: nn.Module, width: int, outputs: int) -> None:
        super().__init__()
        self.body = body
        self.head = head
        self.classifier = nn.Conv2d(width, outputs, 1)
        self.dropout_samples = 1

    def forward(self, image: Tensor) -> Tensor:
        return self.logits_and_features(image)[0]

    def logits_and_features(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Local logits, and what the classifier was fed: (batch, width, rows, steps)."""
        features = self.body(image)
        if self.training and self.dropout_samples > 1:
            features = features.repeat(self.dropout_samples, 1, 1, 1)
        features = self.head(features)
        return self.classifier(features), features


def _layer(inputs: int, outputs: int, kernel: tuple[int, int], pool: tuple[int, int] | None = None) -> nn.Module:
    """The paper's layer: a convolution, group norm, max pooling if `pool` is given, and a leaky rectifier."""
    pooling = [nn.MaxPool2d(pool)] if pool else []
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel), nn.GroupNorm(16, outputs), *pooling, nn.LeakyReLU(0.01))


def _with_dense_layers(layers: list[nn.Module], outputs: int, dropout: float) -> Predictor:
    head = nn.Sequential(nn.Dropout(dropout), _layer(1024, 1024, (1, 1)), nn.Dropout(dropout))
    return Predictor(nn.Sequential(*layers, _layer(128, 1024, (1, 9))), head, 1024, outputs)


def vanilla(outputs: int, dropout: float) -> Predictor:
    """The Vanilla ConvNet of Schlüter 2021, for 80 bands. Nothing is padded."""
    layers: list[nn.Module] = [
        _layer(1, 64, (3, 3)),
        _layer(64, 64, (3, 3), pool=(3, 3)),
        _layer(64, 128, (3, 3)),
        _layer(128, 128, (3, 3)),
        _layer(128, 128, (17, 3), pool=(5, 3)),
    ]
    return _with_dense_layers(layers, outputs, dropout)


class _CroppedUnit(nn.Module):
    """A pre-activation residual unit whose shortcut is cropped to fit its unpadded convolutions."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        opening = [nn.GroupNorm(16, inputs), nn.ReLU()] if inputs > 1 else []
        closing = [nn.GroupNorm(16, outputs), nn.ReLU(), nn.Conv2d(outputs, outputs, 3)]
        self.main = nn.Sequential(*opening, nn.Conv2d(inputs, outputs, 3), *closing)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + self.shortcut(x[:, :, 2:-2, 2:-2])


def resnet(outputs: int, dropout: float) -> Predictor:
    """The small ResNet of Schlüter 2021, for 80 bands."""
    layers = [
        _CroppedUnit(1, 64),
        _CroppedUnit(64, 64),
        nn.MaxPool2d(3),
        _CroppedUnit(64, 128),
        _CroppedUnit(128, 128),
        nn.GroupNorm(16, 128),
        nn.ReLU(),
        _layer(128, 128, (12, 3), pool=(5, 3)),
    ]
    return _with_dense_layers(layers, outputs, dropout)


def tiny(outputs: int, dropout: float) -> Predictor:
    """Five small layers for the demo, for 48 bands."""
    layers: list[nn.Module] = []
    for inputs, width in [(1, 16), (16, 32), (32, 48), (48, 64)]:
        layers += [nn.Conv2d(inputs, width, 3, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    layers += [nn.Conv2d(64, 96, (3, 1), bias=False), nn.BatchNorm2d(96), nn.ReLU()]
    return Predictor(nn.Sequential(*layers), nn.Dropout(dropout), 96, outputs)


class _Backbone(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        return self.network.forward_features(image)  # type: ignore[operator]


def _add_drop_path(body: nn.Module, rate: float) -> None:
    """Stochastic depth for EfficientViT, which has none in timm. The rate grows with depth, as in timm's others."""
    blocks = [block for block in body.modules() if isinstance(block, ResidualBlock)]
    branches = [block.main for block in blocks if block.main and block.shortcut]
    for depth, branch in enumerate(branches, 1):
        branch.add_module("drop_path", DropPath(rate * depth / len(branches)))
        branch.register_forward_hook(lambda branch, _, output: branch.drop_path(output))


def _create(name: str, pretrained: bool, drop_path: float) -> nn.Module:
    """A timm model for one input channel, without its classifier."""
    options: dict[str, Any] = {}
    if name.startswith("tf_"):  # TensorFlow's padding depends on the input's length, and would move the time stamps
        options["pad_type"] = ""
    if drop_path and not name.startswith(_EFFICIENTVIT):
        options["drop_path_rate"] = drop_path
    no_drop_path = KitError(f"timm's {name!r} has no stochastic depth. Set drop_path=0.")
    try:
        network = timm.create_model(name, pretrained, in_chans=1, num_classes=0, **options)
    except Exception as error:  # the hub's errors share no other base
        if "drop_path_rate" in str(error):
            raise no_drop_path from error
        raise KitError(
            f"The timm model {name!r} cannot be had: {error}. If its pretrained weights are out of reach, "
            "give `weights` a local file, or set pretrained=False for a random start."
        ) from error
    if drop_path:
        _add_drop_path(network, drop_path)
        if not any(isinstance(module, DropPath) for module in network.modules()):
            raise no_drop_path
    return network


def timm_backbone(recipe: Recipe, outputs: int, pretrained: bool) -> Predictor:
    """Any convolutional timm model, with a 1x1 classifier in place of its own.

    Unless the recipe's `stages` is 0, only that many of its resolutions are kept: four usually end at a stride of 16.
    A `head_width` puts a layer of that many channels first, which spans all rows and so knows a call's pitch.
    """
    name = recipe.predictor
    body = _Backbone(_create(name, pretrained, recipe.drop_path))
    if recipe.stages:
        try:
            body.network.prune_intermediate_layers([recipe.stages - 1], prune_norm=True)  # type: ignore[operator]
        except (AttributeError, AssertionError) as error:
            raise KitError(f"{name!r} cannot be cut after {recipe.stages} stages: {error}. Set stages=0.") from error
    try:
        with torch.no_grad():
            short, long = (body.eval()(torch.zeros(1, 1, recipe.bands, frames)).shape for frames in (64, 128))
    except (RuntimeError, AssertionError) as error:
        raise KitError(f"{name!r} does not take spectrograms of any length: {error}") from error
    if len(short) != 4 or short[:3] != long[:3]:
        raise KitError(f"{name!r} is not convolutional: it gives no map of (channels, rows, steps).")
    _, channels, rows, _ = short
    head: nn.Module = nn.Dropout(recipe.dropout)
    if recipe.head_width:
        across_rows = nn.Conv2d(channels, recipe.head_width, (rows, 1), bias=False)
        head = nn.Sequential(across_rows, nn.BatchNorm2d(recipe.head_width), nn.SiLU(), head)
    predictor = Predictor(body.train(), head, recipe.head_width or channels, outputs)
    predictor.classifier.weight.data *= 0.1  # so that the first gradients do not wreck pretrained layers
    return predictor
