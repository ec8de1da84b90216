"""What run.json and seen.json hold. Whatever an earlier release stored is migrated here, as it is read."""

from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from kitlib.competition.origins import Marks, is_group
from kitlib.files.storage import read_document, write_document
from kitlib.recipes import Recipe


class RunInfo(TypedDict):
    """The fields of run.json."""

    # What was asked for
    recipe: dict[str, Any]  # empty for an outside model
    fold: int | str | None
    seed: int | None
    minutes: float | None
    custom: dict[str, dict[str, Any]]  # by the name of each own part: see `experiments.own_parts`
    weights: str | None  # the SHA-256 of those that it started from
    teacher_digests: list[str] | None
    split: Literal["folds.csv", "0.1.0"]
    n_folds: int  # its recipe's, or else the work folder's
    group_by: str  # what its soundscapes were held out by; "" leaves that to the work folder
    data: str  # a digest of its examples
    family: str  # a digest of its experiment, whatever the fold
    identity: str  # a digest of those two and the fold
    # For people
    member: str
    parent: str | None
    teachers: list[str]
    pseudo_labels: str
    classes: list[str]
    names: dict[str, list[str]]
    # What came of it
    state: Literal["training", "stopped", "finished", "imported"]
    steps: int
    network: dict[str, Any] | None
    history: list[dict[str, float | None]]
    train_seconds: float
    examples_per_second: float
    waiting_share: float
    unreadable: dict[str, str]
    declares_focal: bool  # of an outside model: whether `seen` says which focal recordings it was trained on


def complete(stored: dict[str, Any]) -> RunInfo:
    """`stored`, with all that it does not say left empty, or None."""
    empty = {
        "recipe": {}, "custom": {}, "names": {}, "unreadable": {}, "teachers": [], "history": [],
        "group_by": "", "data": "", "member": "", "pseudo_labels": "",
        "steps": 0, "train_seconds": 0, "examples_per_second": 0, "waiting_share": 0,
        "state": "training", "split": "folds.csv", "declares_focal": False,
    }  # fmt: skip
    return cast(RunInfo, dict.fromkeys(RunInfo.__annotations__) | empty | stored)


def read_info(folder: Path) -> RunInfo:
    stored = read_document(folder / "run.json")
    info = complete({name: value for name, value in stored.items() if name in RunInfo.__annotations__})
    if info["state"] == "imported":
        return info
    # A setting that is newer than the run is off, and one that the kit has dropped is left out.
    info["recipe"] = {name: info["recipe"].get(name, off) for name, off in Recipe().to_json().items()}
    if "n_folds" not in stored:
        info["n_folds"] = info["recipe"]["n_folds"]
        if info["n_folds"] in (3, 10):  # these were the named recipes' own, and not the user's choice
            info["recipe"]["n_folds"] = 0
    if "minutes" not in stored:
        info["split"] = "0.1.0"
    if info["state"] == "finished" and is_sized_by_time(info) and not info["minutes"]:
        # The limit was not stored, or a Kaggle session set it. Estimate it from the time that training took.
        info["minutes"] = info["train_seconds"] / 60 / 0.95 + 0.3
    for name, part in info["custom"].items():
        if isinstance(part, str):  # a digest of the source alone
            info["custom"][name] = {"source": part, "values": {}, "trial": None}
    return info


def is_sized_by_time(info: RunInfo) -> bool:
    """Whether the clock, and not its recipe, settled the length of a finished run."""
    steps = info["recipe"]["steps"]
    return not steps or (info["recipe"]["finish_in_time"] and info["steps"] < steps)


def read_seen(folder: Path) -> Marks:
    stored = read_document(folder / "seen.json")
    return frozenset(stored["recordings"] + stored.get("groups", []))


def write_seen(folder: Path, seen: Marks) -> None:
    groups = set(filter(is_group, seen))
    write_document(folder / "seen.json", {"recordings": sorted(seen - groups), "groups": sorted(groups)})
