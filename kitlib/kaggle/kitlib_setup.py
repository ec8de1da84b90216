"""Run by each notebook's set-up cell on Kaggle, from the library dataset: makes kitlib importable, offline.

It changes nothing of the image. The library, and the packages that the image lacks, go into scratch space.
"""

import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

# An image's onnx may not import: 1.24 does not with protobuf 5. Its ONNX Runtime has not checked the exports.
ALWAYS_OURS = {"onnx", "onnxruntime"}


def attached(slug: str) -> list[Path]:
    inputs = Path(os.environ.get("KITLIB_KAGGLE_ROOT", "/kaggle"), "input")
    return [path for place in ("", "datasets/*/", "datasets/organizations/*/") for path in inputs.glob(place + slug)]


def install(names: list[str], target: str) -> None:
    wheels = attached("kitlib-wheels")
    if not wheels:
        raise RuntimeError(f"The kit needs {', '.join(names)}. Attach the dataset kitlib-wheels.")
    options = ["--isolated", "--no-index", "--no-deps", "--no-compile", f"--find-links={wheels[0]}", "--target", target]
    pip = subprocess.run([sys.executable, "-m", "pip", "install", *options, *names], capture_output=True, text=True)
    if pip.returncode:
        raise RuntimeError(
            f"{wheels[0]} cannot give {', '.join(names)} to Python {sys.version.split()[0]}. If Kaggle has moved to a "
            f"newer Python, add it to kitlib.kaggle.datasets.PYTHONS and package again.\n{pip.stderr}"
        )


def set_up(library: Path) -> None:
    started = time.time()
    scratch = tempfile.mkdtemp(prefix="kitlib-")
    with zipfile.ZipFile(library / "kitlib.whl") as archive:
        archive.extractall(scratch)
    needed = json.loads((library / "kitlib.json").read_text())["packages"]
    present = {name for name in needed if any(importlib.metadata.distributions(name=name))} - ALWAYS_OURS
    install([name for name in needed if name not in present], scratch)
    sys.path.insert(0, scratch)
    # Through the environment, child kernels and worker processes get the same.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [scratch, os.environ.get("PYTHONPATH")]))
    for hub in (hub for dataset in attached("kitlib-pretrained-*") for hub in dataset.rglob("hub")):
        os.environ.update(HF_HUB_CACHE=str(hub), HF_HUB_OFFLINE="1", TORCH_HOME=str(hub.parent))
    os.environ["KITLIB_SESSION_START"] = str(started)


if __name__ == "<run_path>" and "KITLIB_SESSION_START" not in os.environ:
    set_up(Path(__file__).parent)
