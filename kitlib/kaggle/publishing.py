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

POLL_S = 5.0
PATIENCE_S = 3600.0
MOST_ERRORS = 24  # in a row. What was just created may be unknown for a while
_VERSION = "current_version_number"
_STATUS = r'\{"status".*\}'
_TROUBLE = re.compile(r"are not valid \w+ sources|does not resolve to the specified id")


def publish(kernel: Kernel) -> None:
    """Upload, wait, push and report. A submission's visible run is awaited too. The competition is never entered."""
    for dataset in kernel.datasets:
        _upload(dataset)
        print(f"# {dataset.id} is ready.", flush=True)
    version = _expect(r"Kernel version (\d+) successfully pushed", "kernels", "push", "-p", str(kernel.folder))[1]
    print(f"# {kernel.id} is pushed, as version {version}.", flush=True)
    if kernel.competition:
        # Without the version, the answer may be about the previous run.
        for said in _polling(r"(?s).*KernelWorkerStatus.*", "kernels", "status", f"{kernel.id}/{version}"):
            if re.search(r"KernelWorkerStatus\.(ERROR|CANCEL)", said):
                raise KitError(f"The visible run failed, so do not submit it. See its log on Kaggle.\n{said}")
            if "KernelWorkerStatus.COMPLETE" in said:
                print("# Its visible run is complete.")
                break
    print(kernel.next_step(version))


def _upload(dataset: Dataset) -> None:
    status = ["datasets", "status", dataset.id, "--format", "json"]
    found = re.search(_STATUS, _kaggle(*status))  # Kaggle answers 403 or 404 for a dataset that does not exist
    statuses: Iterator[dict[str, Any]] = map(json.loads, _polling(_STATUS, *status))
    before = json.loads(found[0]) if found else {"status": "deleted", _VERSION: 0}
    while before["status"] not in (
        "ready",
        "failed",
        "deleted",
    ):  # an earlier upload, whose version would be taken for this one's
        before = next(statuses)
    if dataset.fixed and before["status"] == "ready":
        return
    action = ["version", "-m", "kitlib"] if found else ["create"]
    _expect("is being created", "datasets", *action, "-r", "zip", "-p", str(dataset.folder))
    # The CLI asks for the status first and for the version after, so the first status beside the new version's
    # number may still be the old version's.
    is_ours = not found
    for now in statuses:
        if now["status"] in ("failed", "deleted") and (is_ours or now["status"] != before["status"]):
            raise KitError(f"Kaggle reports {dataset.id} as {now['status']}. Nothing was pushed.")
        if now["status"] == "ready" and is_ours:
            return
        is_ours = is_ours or now[_VERSION] > before[_VERSION]


def _polling(answer: str, *arguments: str) -> Iterator[str]:
    """Repeat a command, and yield each match of `answer`. Any other reply is shown, and ends the wait if it lasts."""
    deadline = time.monotonic() + PATIENCE_S
    errors = 0
    while time.monotonic() < deadline:
        found = re.search(answer, said := _kaggle(*arguments))
        errors = 0 if found else errors + 1
        if found:
            yield found[0]
        elif errors == MOST_ERRORS:
            raise KitError(f"`kaggle {' '.join(arguments)}` keeps failing:\n{said[-1500:]}")
        elif errors == 1:
            print(f"# `kaggle {' '.join(arguments)}` failed, and is tried again: {said[-500:].strip()}", flush=True)
        time.sleep(POLL_S)
    raise KitError(f"Gave up on `kaggle {' '.join(arguments)}` after {PATIENCE_S / 60:g} min. Look at it on Kaggle.")


def _expect(success: str, *arguments: str) -> re.Match[str]:
    said = _kaggle(*arguments)
    if not (found := re.search(success, said)) or _TROUBLE.search(said):
        raise KitError(f"`kaggle {' '.join(arguments)}` did not succeed:\n{said[-1500:]}")
    return found


def _kaggle(*arguments: str) -> str:
    command = [sys.executable, "-P", "-m", "kaggle", *arguments]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    said = done.stderr + done.stdout
    if "Authentication required" in said:
        raise KitError(f"Kaggle does not accept the CLI's credentials, or there are none:\n{said[-1500:]}")
    return said
