"""Scoring on a GPU where there is one. A submission never does: Kaggle gives it none."""

import copy
import os
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime

from kitlib.base.errors import KitError
from kitlib.files.audio import trial_noise
from kitlib.inference.network import CUDA, TOLERANCE, Network, NetworkSpec
from kitlib.inference.run import Run


def current_gpu() -> str:
    """The PyTorch name of this thread's GPU, or nothing."""
    if not visible_gpus():
        return ""
    import torch

    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else ""


def visible_gpus() -> list[str]:
    """This process's GPUs, as CUDA_VISIBLE_DEVICES names them. Counting takes none of their memory."""
    if not shutil.which("nvidia-smi"):  # which spares the seconds that torch takes to import
        return []
    import torch

    count = torch.cuda.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def fastest_networks(threads: int) -> Callable[[Path, NetworkSpec], Network]:
    """What loads networks for this thread's GPU, or else for the CPU. Any thread may call it, and each loads once.

    A GPU runs a recipe's network from the PyTorch weights beside its ONNX file. Others need ONNX Runtime's GPU build.
    """
    gpu = current_gpu()
    loading = threading.Lock()
    loaded: dict[tuple[Path, str], Network] = {}

    def load(path: Path, spec: NetworkSpec) -> Network:
        on_cpu = Network(path, spec, threads)
        return _moved_to(gpu, on_cpu, threads) if gpu else on_cpu

    def load_once(path: Path, spec: NetworkSpec) -> Network:
        with loading:
            if (path, spec.digest) not in loaded:
                loaded[path, spec.digest] = load(path, spec)
            return loaded[path, spec.digest]

    return load_once


def _moved_to(gpu: str, on_cpu: Network, threads: int) -> Network:
    """The network stays on the CPU unless the GPU gives the same for some noise."""
    features = on_cpu.spec.features
    noise = features(trial_noise(5 * features.rate))
    try:
        on_gpu = _in_torch(on_cpu, gpu) if _has_torch_weights(on_cpu) else _in_onnx_runtime(on_cpu, gpu, threads)
        found = on_gpu(noise).logits
        np.testing.assert_allclose(found, on_cpu(noise).logits, rtol=TOLERANCE / 10, atol=TOLERANCE, verbose=False)
    except Exception as error:  # ONNX Runtime's errors share no other base
        print(f"{on_cpu.path.parent} is scored on the CPU. On {gpu}: {error}", file=sys.stderr)
        return on_cpu
    return on_gpu


def _has_torch_weights(network: Network) -> bool:
    if network.spec.kind != "mel" or not network.path.with_name("model.safetensors").exists():
        return False
    return "predictor" not in Run.open(network.path.parent).info["custom"]


def _in_torch(network: Network, gpu: str) -> Network:
    from kitlib.scoring.load import BatchedModel

    on_gpu = copy.copy(network)
    on_gpu.batched = BatchedModel(network.path.parent, gpu)
    return on_gpu


def _in_onnx_runtime(network: Network, gpu: str, threads: int) -> Network:
    """It finds CUDA's libraries because torch has loaded them. Where it does not, it would quietly use the CPU."""
    if CUDA not in onnxruntime.get_available_providers():
        raise KitError("it needs onnxruntime-gpu in place of onnxruntime.")
    on_gpu = Network(network.path, network.spec, threads, gpu)
    if CUDA not in on_gpu.session.get_providers():
        raise KitError(f"onnxruntime-gpu {onnxruntime.__version__} did not start. It must be for torch's CUDA version.")
    return on_gpu
