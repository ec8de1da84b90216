"""Run by each notebook's set-up cell where kitlib is not installed, as on Kaggle: makes it importable.

It lies in a packed library (`kitlib-library`), or in a copy of the repository. It changes nothing of the image.
The library goes into scratch space, with the packages that the image lacks: from attached wheels, or else the internet.
"""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

# What Kaggle's image may lack.
UNPINNED = ("onnxruntime", "soxr", "av", "safetensors", "lazy_loader", "filelock", "ml_dtypes")
# Only exports need these, and they fit each other. This onnx takes any protobuf that an image may have.
PINNED = {"onnx": "1.18.0", "protobuf": "5.29.5", "onnxscript": "0.7.2", "onnx_ir": "1.2.0"}
# An image's onnx may not import: 1.24 does not with protobuf 5. Its ONNX Runtime has not checked the exports.
ALWAYS_OURS = {"onnx", "onnxruntime"}
# The last build for CUDA 12, which it finds in the image's torch. Later ones need CUDA 13.
GPU_RUNTIME = "onnxruntime-gpu==1.26.0"


def attached(name: str) -> list[Path]:
    """The datasets of this name, and then the folders of this name in notebooks' outputs."""
    inputs = Path(os.environ.get("KITLIB_KAGGLE_ROOT", "/kaggle"), "input")
    places = ("", "datasets/*/", "datasets/organizations/*/", "notebooks/*/*/", "*/")
    return [path for place in places for path in sorted(inputs.glob(place + name))]


def install(names: list[str], target: str, wheels: Path | None) -> None:
    if wheels:
        options = ["--isolated", "--no-index", f"--find-links={wheels}", *names]
        failure = (
            f"{wheels} cannot give {', '.join(names)} to Python {sys.version.split()[0]}. If Kaggle has moved to a "
            "newer Python, add it to kitlib.kaggle.datasets.PYTHONS and package again."
        )
    else:
        options = ["--retries=1", *(f"{name}=={PINNED[name]}" if name in PINNED else name for name in names)]
        failure = (
            f"The kit needs {', '.join(names)}. Turn the internet on in the notebook's settings. "
            "To stay offline, attach the output of 00_quickstart or 07_package, or the dataset kitlib-wheels."
        )
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", target, *options]
    pip = subprocess.run(command, capture_output=True, text=True)
    if pip.returncode:
        raise RuntimeError(f"{failure}\n{pip.stderr}")


def set_up(here: Path) -> None:
    started = time.time()
    scratch = tempfile.mkdtemp(prefix="kitlib-")
    if (here / "kitlib.whl").exists():
        with zipfile.ZipFile(here / "kitlib.whl") as archive:
            archive.extractall(scratch)
    else:
        for name in ("kitlib", "notebooks", "submission"):
            shutil.copytree(here.parents[1] / name, Path(scratch, name))
    needed = [*UNPINNED, *PINNED]
    present = {name for name in needed if any(importlib.metadata.distributions(name=name))} - ALWAYS_OURS
    wheels = next(iter(attached("kitlib-wheels")), None)
    gpu_wheels = next(iter(attached("kitlib-gpu-wheels-*")), None)
    if shutil.which("nvidia-smi"):
        try:
            install([GPU_RUNTIME], scratch, gpu_wheels)
            present.add("onnxruntime")
        except RuntimeError:  # without the internet, the attached wheels have the CPU's build
            if gpu_wheels or not wheels:
                raise
    install([name for name in needed if name not in present], scratch, wheels)
    sys.path.insert(0, scratch)
    # Through the environment, child kernels and worker processes get the same.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [scratch, os.environ.get("PYTHONPATH")]))
    for hub in (hub for dataset in attached("kitlib-pretrained-*") for hub in dataset.rglob("hub")):
        os.environ.update(HF_HUB_CACHE=str(hub), HF_HUB_OFFLINE="1", TORCH_HOME=str(hub.parent))
    os.environ["KITLIB_SESSION_START"] = str(started)
    print(f"kitlib is from {here}")


if __name__ == "<run_path>" and "KITLIB_SESSION_START" not in os.environ:
    set_up(Path(__file__).parent)
