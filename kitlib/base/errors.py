"""The error that users can mend, and the wording that goes with it."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any


class KitError(ValueError):
    """Bad input. The message names the file or setting, and the cause."""


class AudioError(KitError):
    """One file cannot be used."""

    def __init__(self, path: object, cause: str) -> None:
        super().__init__(path, cause)
        self.path, self.cause = path, cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


def check_choice(kind: str, name: object, known: Collection[str]) -> None:
    """Raise unless `name` is one of `known`, naming the nearest one."""
    if name in list(known):
        return
    nearest = difflib.get_close_matches(str(name).lower(), list(known), n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {listing(known, 12)}."
    raise KitError(f"Unknown {kind} {name!r}. {hint}")


def listing(items: Iterable[object], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "none") + more


def listing_causes(failures: Mapping[Any, str]) -> str:
    """The first few files that failed, each with its cause."""
    return listing((f"{file} ({cause})" for file, cause in failures.items()), 3)
