"""Sending a kernel and its datasets through the kaggle CLI. It exits with 0 on many failures, so its words decide."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

from kitlib.base.errors import KitError
from kitlib.kaggle.datasets import Dataset
from kitlib.kaggle.kernels import Kernel

POLL_S, PATIENCE_S = 5.0, 3600.0
_VERSION = "current_version_number"
_TROUBLE = re.compile(r"are not valid \w+ sources|does not resolve to the specified id")


def publish(kernel: Kernel) -> None:
    """Upload, wait, push and report. A submission's visible run is awaited too. The competition is never entered."""
    for dataset in kernel.datasets:
        _upload(dataset)
        print(f"# {dataset.id} is ready.", flush=True)
    version = _expect(r"Kernel version (\d+) successfully pushed", "kernels", "push", "-p", str(kernel.folder))[1]
    print(f"# {kernel.id} is pushed, as version {version}.", flush=True)
    if kernel.competition:
        for _ in _polling(f"{kernel.id} to complete"):
            said = _kaggle("kernels", "status", kernel.id)
            if re.search(r"KernelWorkerStatus\.(ERROR|CANCEL)", said):
                raise KitError(f"The visible run failed, so do not submit it. See its log on Kaggle.\n{said}")
            if "KernelWorkerStatus.COMPLETE" in said:
                print("# Its visible run is complete.")
                break
    print(kernel.next_step(version))


def _upload(dataset: Dataset) -> None:
    before, uploads = _status(dataset), 0
    if not (before and dataset.fixed):
        action = ["version", "-m", "kitlib"] if before else ["create"]
        _expect("is being created", "datasets", *action, "-r", "zip", "-p", str(dataset.folder))
        uploads = 1
    for _ in _polling(f"{dataset.id} to be ready"):
        now = _status(dataset)
        if now.get("status") in ("failed", "deleted"):
            raise KitError(f"Kaggle reports {dataset.id} as {now['status']}. Nothing was pushed.")
        # The earlier version is ready too, and a kernel that was pushed now would get that one.
        if now.get("status") == "ready" and now[_VERSION] >= before.get(_VERSION, 0) + uploads:
            return


def _status(dataset: Dataset) -> dict[str, Any]:
    """Empty if Kaggle does not know the dataset."""
    found = re.search(r'\{"status".*\}', _kaggle("datasets", "status", dataset.id, "--format", "json"))
    return json.loads(found[0]) if found else {}


def _polling(awaited: str) -> Iterator[None]:
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        yield
        time.sleep(POLL_S)
    raise KitError(f"Gave up after waiting {PATIENCE_S / 60:g} min for {awaited}. Look at it on Kaggle.")


def _expect(success: str, *arguments: str) -> re.Match[str]:
    said = _kaggle(*arguments)
    if not (found := re.search(success, said)) or _TROUBLE.search(said):
        raise KitError(f"`kaggle {' '.join(arguments)}` did not succeed:\n{said[-1500:]}")
    return found


def _kaggle(*arguments: str) -> str:
    command = [sys.executable, "-P", "-m", "kaggle", *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    return done.stderr + done.stdout
