"""Stand-ins for torch functions that ONNX Runtime runs slowly or inexactly, or that PyTorch does not export."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.signal.windows import general_cosine
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_LONGEST_FFT = 16_384  # the matrices grow faster than the length


def _real_fft(frames: Tensor, gain: float) -> Tensor:
    """(batch, n, frames) to complex (batch, n // 2 + 1, frames), as two matrix products (Cooley and Tukey).

    With n = rows * columns, the first transforms each column, and the second combines the columns.
    """
    batch, n, count = frames.shape
    rows = next(size for size in range(math.isqrt(n), n + 1) if n % size == 0 and size * size >= n)
    columns = n // rows
    coarse = np.arange(rows // 2 + 1)  # the input is real, so the other half mirrors these
    first = np.exp(-2j * np.pi * np.outer(coarse, np.arange(rows)) / rows) * gain
    first = np.stack([first.real, first.imag], axis=1).reshape(-1, rows)
    bins = coarse[:, None] + rows * np.arange(columns)  # what the second product gives: (coarse, columns)
    second = np.exp(-2j * np.pi * bins[:, :, None] * np.arange(columns) / n)
    is_mirrored = bins > n // 2
    sign = np.where(is_mirrored, -1, 1)[:, :, None]
    second = np.block([[second.real, -second.imag], [sign * second.imag, sign * second.real]])
    _, places = np.unique(np.where(is_mirrored, n - bins, bins), return_index=True)
    real_places = torch.tensor(places + places // columns * columns)

    partial = torch.tensor(first, dtype=frames.dtype) @ frames.reshape(batch, rows, -1)
    spectrum = torch.tensor(second, dtype=frames.dtype) @ partial.reshape(batch, len(coarse), 2 * columns, count)
    spectrum = spectrum.reshape(batch, -1, count)
    return torch.complex(spectrum.index_select(1, real_places), spectrum.index_select(1, real_places + columns))


def _stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if onesided is False or align_to_window or input.is_complex() or n_fft > _LONGEST_FFT:
        return NotImplemented
    hop = hop_length or n_fft // 4
    waves = input.reshape(-1, 1, input.shape[-1])
    if center:
        waves = F.pad(waves, (n_fft // 2, n_fft // 2), pad_mode)
    count = (waves.shape[2] - n_fft) // hop + 1
    # Each frame is a few neighbouring hops, so slices cut them faster than an index for every sample.
    hops_per_frame = math.ceil(n_fft / hop)
    length = (count + hops_per_frame) * hop
    hops = F.pad(waves, (0, length))[:, 0, :length].reshape(len(waves), -1, hop).mT
    frames = torch.cat([hops[:, :, start : start + count] for start in range(hops_per_frame)], dim=1)[:, :n_fft]
    if window is None:
        window = torch.ones(win_length or n_fft)
    left = (n_fft - len(window)) // 2
    frames = frames * F.pad(window, (left, n_fft - len(window) - left))[:, None]
    spectrum = _real_fft(frames, n_fft**-0.5 if normalized else 1).reshape(*input.shape[:-1], -1, count)
    return spectrum if return_complex else torch.view_as_real(spectrum)


def _rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Any:
    size = n or input.shape[dim]
    if size > _LONGEST_FFT:
        return NotImplemented
    frames = F.pad(input.movedim(dim, -1), (0, size))[..., :size]
    gain = {"forward": 1 / size, "ortho": size**-0.5}.get(norm or "", 1)
    spectrum = torch.view_as_real(_real_fft(frames.reshape(1, -1, size).mT, gain))
    spectrum = spectrum.transpose(1, 2).reshape(*frames.shape[:-1], -1, 2).movedim(-2, dim % input.ndim)
    return torch.view_as_complex(spectrum.contiguous())


def _median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(input.flatten(), 0).values
    middle = (input.shape[dim] - 1) // 2
    parts = [part.narrow(dim, middle, 1) for part in input.topk(middle + 1, dim, largest=False)]
    return torch.return_types.median(parts if keepdim else [part.squeeze(dim) for part in parts])  # type: ignore[arg-type]


def _adaptive_max_pool(input: Tensor, output_size: Any, axes: int) -> Tensor:
    sizes = [output_size] * axes if isinstance(output_size, int) else output_size
    for axis, size in zip(range(-axes, 0), sizes):
        length = input.shape[axis]
        if size not in (None, length):
            bounds = [(cell * length // size, math.ceil((cell + 1) * length / size)) for cell in range(size)]
            input = torch.cat([input.narrow(axis, start, end - start).amax(axis, True) for start, end in bounds], axis)
    return input


def _quantile(input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, **options: Any) -> Any:
    if dim is None or options or not isinstance(q, float):
        return NotImplemented
    place = q * (input.shape[dim] - 1)
    ordered = input.sort(dim=dim).values
    value = ordered.select(dim, math.floor(place)).lerp(ordered.select(dim, math.ceil(place)), place % 1)
    return value.unsqueeze(dim) if keepdim else value


def _cosine_window(
    window_length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, dtype: Any = None, **_: Any
) -> Tensor:
    """Hamming's by default. ONNX's own has other coefficients."""
    window = general_cosine(window_length, [alpha, beta], sym=not periodic)
    return torch.tensor(window, dtype=dtype or torch.float32)


_STAND_INS: dict[str, Callable] = {
    "stft": _stft,
    "fft_rfft": _rfft,
    "hamming_window": _cosine_window,
    "hann_window": functools.partial(_cosine_window, alpha=0.5, beta=0.5),
    "quantile": _quantile,
    "median": _median,
    "adaptive_max_pool1d": lambda input, output_size, **_: _adaptive_max_pool(input, output_size, 1),
    "adaptive_max_pool2d": lambda input, output_size, **_: _adaptive_max_pool(input, output_size, 2),
}


class StandIns(TorchFunctionMode):
    """Within it, the stand-ins run in place of torch's functions."""

    def __torch_function__(self, function: Callable, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        stand_in = _STAND_INS.get(getattr(function, "__name__", "").lstrip("_"))
        result = stand_in(*arguments, **keywords or {}) if stand_in else NotImplemented
        return function(*arguments, **keywords or {}) if result is NotImplemented else result
