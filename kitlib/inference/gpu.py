"""Scoring on a GPU where there is one. A submission never does: Kaggle gives it none."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime

from kitlib.inference.network import CUDA, TOLERANCE, Network, NetworkSpec
from kitlib.inference.run import Run


def gpu() -> str:
    """The PyTorch name of this process's GPU, or nothing."""
    if not shutil.which("nvidia-smi"):  # which spares the seconds that torch takes to import
        return ""
    import torch

    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else ""


def fastest_network(path: Path, spec: NetworkSpec, threads: int = 1) -> Network:
    """In PyTorch on a GPU if a run's weights lie beside the ONNX file, else in ONNX Runtime, on a GPU if it can."""
    if not (device := gpu()):
        return Network(path, spec, threads)
    if path.with_name("model.safetensors").exists() and "predictor" not in Run.open(path.parent).info["custom"]:
        return _in_torch(Network(path, spec, threads), device)
    if CUDA in onnxruntime.get_available_providers():
        return Network(path, spec, threads, CUDA)
    return Network(path, spec, threads)


def _in_torch(network: Network, device: str) -> Network:
    """The network stays on the CPU unless the device gives the same for some noise."""
    from kitlib.inference.load import BatchedModel

    features = network.spec.features
    noise = features(np.random.default_rng(0).normal(0, 0.05, 5 * features.rate))
    expected = network(noise).logits
    try:
        network.batched = BatchedModel(network.path.parent, device)
        np.testing.assert_allclose(network(noise).logits, expected, rtol=TOLERANCE / 10, atol=TOLERANCE, verbose=False)
    except (RuntimeError, AssertionError) as error:  # a P100 counts as available, and fails at its first operation
        print(f"{network.path.parent} is scored on the CPU. On {device}: {error}", file=sys.stderr)
        network.batched = None
    return network
