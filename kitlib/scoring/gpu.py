"""Scoring on a GPU where there is one. A submission never does: Kaggle gives it none."""

import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

from kitlib.files.audio import trial_noise
from kitlib.inference.network import CUDA, TOLERANCE, Network, NetworkSpec
from kitlib.inference.run import Run


def current_gpu() -> str:
    """The PyTorch name of this thread's GPU, or nothing."""
    if not shutil.which("nvidia-smi"):  # which spares the seconds that torch takes to import
        return ""
    import torch

    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else ""


def fastest_networks(threads: int) -> Callable[[Path, NetworkSpec], Network]:
    """What loads networks for this thread's GPU, or else for the CPU. Any thread may call it, and each loads once.

    A GPU runs a recipe's network from the PyTorch weights beside its ONNX file. Others need ONNX Runtime's GPU build.
    """
    gpu = current_gpu()
    loading = threading.Lock()
    loaded: dict[tuple[Path, str], Network] = {}

    def load(path: Path, spec: NetworkSpec) -> Network:
        has_weights = gpu and spec.kind == "mel" and path.with_name("model.safetensors").exists()
        if has_weights and "predictor" not in Run.open(path.parent).info["custom"]:
            return _in_torch(Network(path, spec, threads), gpu)
        return Network(path, spec, threads, gpu if CUDA in onnxruntime.get_available_providers() else "")

    def load_once(path: Path, spec: NetworkSpec) -> Network:
        with loading:
            if (path, spec.digest) not in loaded:
                loaded[path, spec.digest] = load(path, spec)
            return loaded[path, spec.digest]

    return load_once


def _in_torch(network: Network, device: str) -> Network:
    """The network stays on the CPU unless the device gives the same for some noise."""
    from kitlib.scoring.load import BatchedModel

    features = network.spec.features
    noise = features(trial_noise(5 * features.rate))
    expected = network(noise).logits
    try:
        network.batched = BatchedModel(network.path.parent, device)
        np.testing.assert_allclose(network(noise).logits, expected, rtol=TOLERANCE / 10, atol=TOLERANCE, verbose=False)
    except (RuntimeError, AssertionError) as error:  # a P100 counts as available, and fails at its first operation
        print(f"{network.path.parent} is scored on the CPU. On {device}: {error}", file=sys.stderr)
        network.batched = None
    return network
