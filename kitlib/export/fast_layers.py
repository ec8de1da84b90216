"""Layers that give the same logits as a predictor's own, and that ONNX Runtime runs faster on a CPU."""

import copy
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kitlib.models.backbones import Layer

_FOURIER_CHANNELS = 128  # with fewer, the transforms cost what the convolution saves


class _FoldedGroupNorm(nn.Module):
    """Its scale and shift as a depthwise convolution, which ONNX Runtime fuses with the rectifier after it."""

    def __init__(self, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(norm.num_groups, norm.num_channels, norm.eps, affine=False)
        self.affine = nn.Conv2d(norm.num_channels, norm.num_channels, 1, groups=norm.num_channels)
        self.affine.weight.data, self.affine.bias = norm.weight.data.view(-1, 1, 1, 1), norm.bias

    def forward(self, x: Tensor) -> Tensor:
        return self.affine(self.norm(x))


def _scale_and_shift(norm: nn.GroupNorm, mean: Tensor, mean_square: Tensor) -> tuple[Tensor, Tensor]:
    """What a group norm does to each channel, (channels,), given the channels' first two moments."""
    mean, mean_square = (moment.view(norm.num_groups, -1).mean(1, keepdim=True) for moment in (mean, mean_square))
    scale = norm.weight.view(norm.num_groups, -1) / ((mean_square - mean * mean).clamp(min=0) + norm.eps).sqrt()
    return scale.flatten(), norm.bias - (mean * scale).flatten()


class _NormedStem(nn.Module):
    """A first convolution with the group norm after it folded in: its moments follow from the image's patches."""

    def __init__(self, conv: nn.Conv2d, norm: nn.GroupNorm) -> None:
        super().__init__()
        self.norm, self.shape, taps = norm, conv.weight.shape, conv.weight[0].numel()
        self.weights = torch.column_stack([parameter.reshape(len(parameter), -1) for parameter in conv.parameters()])
        self.patches = copy.deepcopy(conv)  # a channel per tap, and one of ones for the bias
        self.patches.weight.data = torch.eye(taps + 1, taps).view(-1, *self.shape[1:])
        self.patches.bias = nn.Parameter(torch.eye(taps + 1)[-1])

    def forward(self, x: Tensor) -> Tensor:
        patches = self.patches(x)[0].flatten(1)  # (taps + 1, positions)
        moments = self.weights @ (patches @ patches.T / patches.shape[1])
        scale, shift = _scale_and_shift(self.norm, moments[:, -1], (moments * self.weights).sum(1))
        scaled = self.weights * scale[:, None]
        return F.conv2d(x, scaled[:, :-1].reshape(self.shape), scaled[:, -1] + shift)


class _PooledFirst(nn.Module):
    """A convolution, group norm and max pooling, with only the pooled map normalised."""

    def __init__(self, conv: nn.Conv2d, norm: nn.GroupNorm, pool: nn.Module) -> None:
        super().__init__()
        # A negative scale would make the maximum a minimum, so those channels are turned over before.
        self.conv, self.norm, self.pool, self.sign = conv, norm, pool, torch.where(norm.weight < 0, -1.0, 1.0)
        for parameter in conv.parameters():
            parameter.data = (parameter.transpose(0, -1) * self.sign).transpose(0, -1)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv(x)
        column = (int(y.shape[2]), 1)  # means in two steps, since one long float32 sum is inexact
        mean, mean_square = (F.avg_pool2d(z, column).mean((0, 2, 3)) for z in (y, y * y))
        scale, shift = _scale_and_shift(self.norm, mean * self.sign, mean_square)
        return self.pool(y) * (scale * self.sign)[:, None, None] + shift[:, None, None]


class _FourierConv(nn.Module):
    """An unpadded convolution over an input of `rows` rows, as a product of Fourier transforms along those rows.

    Each complex product is three real ones, of the waves at three phases. So Vanilla's 17 x 3 layer takes 31 products
    per channel pair and time tap, in place of 85.
    """

    analysis: Tensor
    synthesis: Tensor
    bias: Tensor

    def __init__(self, conv: nn.Conv2d, rows: int) -> None:
        super().__init__()
        outputs, inputs, height, width = conv.weight.shape
        # Bin 0 and Nyquist's are real. Each other bin also stands for its mirror image.
        real = [(number, 0, 1) for number in range(rows // 2 + 1) if 2 * number % rows == 0]
        others = [(number, third * math.pi / 3, 8 / 3) for number in range(1, (rows + 1) // 2) for third in range(3)]
        bins, phases, gains = torch.tensor(real + others, dtype=torch.float64).T[:, :, None]
        angles = 2 * math.pi * bins * torch.arange(rows) / rows  # (waves, rows)
        synthesis = gains / rows * torch.cos(angles[:, : rows - height + 1] - 2 * phases)
        kernels = torch.einsum("wr,oirt->woit", torch.cos(angles[:, :height] + phases).float(), conv.weight)
        self.register_buffer("analysis", torch.cos(angles - phases).float())
        self.register_buffer("synthesis", synthesis.T.float())
        self.product = nn.Conv2d(len(bins) * inputs, len(bins) * outputs, (1, width), groups=len(bins), bias=False)
        self.product.weight.data = kernels.reshape(-1, inputs, 1, width)
        self.register_buffer("bias", (torch.zeros(outputs) if conv.bias is None else conv.bias.data)[:, None, None])

    def forward(self, x: Tensor) -> Tensor:
        waves, rows = self.analysis.shape
        spectra = self.analysis @ x.transpose(1, 2).reshape(rows, -1)  # (waves, inputs * steps)
        products = self.product(spectra.view(1, self.product.in_channels, 1, -1))  # (1, waves * outputs, 1, steps)
        y = self.synthesis @ products.reshape(waves, -1)  # (rows left, outputs * steps)
        return y.view(1, len(self.synthesis), len(self.bias), -1).transpose(1, 2) + self.bias


def _suits_fourier(conv: nn.Conv2d, rows: int) -> bool:
    plain = (conv.stride, conv.padding, conv.dilation, conv.groups) == ((1, 1), (0, 0), (1, 1), 1)
    products, height = 1.5 * rows, conv.kernel_size[0]
    return plain and conv.in_channels >= _FOURIER_CHANNELS and products < 0.65 * height * (rows - height + 1)


@torch.no_grad()
def use_fast_layers(predictor: nn.Module, image: Tensor) -> None:
    """Replace layers in place. From then on it takes one image at a time, as high as `image` (1, 1, bands, frames)."""
    rows: dict[nn.Module, int] = {}
    convs = [module for module in predictor.modules() if type(module) is nn.Conv2d]
    hooks = [conv.register_forward_pre_hook(lambda conv, x: rows.update({conv: x[0].shape[2]})) for conv in convs]
    predictor(image)
    for hook in hooks:
        hook.remove()
    _rewritten(predictor, rows)


def _rewritten(module: nn.Module, rows: dict[nn.Module, int]) -> nn.Module:
    match list(module) if isinstance(module, Layer) else None:
        case [nn.Conv2d(in_channels=1) as conv, nn.GroupNorm() as norm, rectifier]:
            return nn.Sequential(_NormedStem(conv, norm), rectifier)
        case [nn.Conv2d() as conv, nn.GroupNorm() as norm, pool, rectifier] if not _suits_fourier(conv, rows[conv]):
            return nn.Sequential(_PooledFirst(conv, norm, pool), rectifier)
    if type(module) is nn.GroupNorm and module.affine:
        return _FoldedGroupNorm(module)
    if type(module) is nn.Conv2d and module in rows and _suits_fourier(module, rows[module]):
        return _FourierConv(module, rows[module])
    for name, child in module.named_children():
        setattr(module, name, _rewritten(child, rows))
    return module
