"""What is attached to a Kaggle session, under either of the two mount layouts."""

import os
from pathlib import Path

from kitlib.base.errors import KitError, listing
from kitlib.files.storage import relative_name

# The newer layout. The older one has every input at input/<slug>.
_KINDS = {"competitions": "*", "datasets": "*/*", "notebooks": "*/*", "models": "*/*"}


def root() -> Path:
    return Path(os.environ.get("KITLIB_KAGGLE_ROOT", "/kaggle"))


def attached() -> list[Path]:
    """The folder of each attached input. Empty anywhere but on Kaggle."""
    inputs = root() / "input"
    older = [path for path in inputs.glob("*/") if path.name not in _KINDS]
    return sorted(older + [path for kind, depth in _KINDS.items() for path in inputs.glob(f"{kind}/{depth}/")])


def competitions() -> list[Path]:
    found = [folder for folder in attached() if (folder / "sample_submission.csv").exists()]
    return [folder for folder in found if folder.parent.name == "competitions"] or found


def only(found: list[Path], what: str, remedy: str) -> Path:
    """The one of `found`. A guess between several could cost a submission."""
    if len(found) != 1:
        seen = f"Found: {listing(found)}" if found else f"Attached: {listing(attached(), 10)}"
        raise KitError(f"This needs one attached {what}, not {len(found)}. {seen}. {remedy}")
    return found[0]


def resolve(reference: str) -> Path:
    """Where a competition's slug, `owner/slug` or `owner/slug/path/below` is mounted."""
    parts = Path(relative_name(reference, "An input")).parts
    named = [folder for folder in attached() if folder.name == parts[:2][-1]]
    found = [folder for folder in named if len(parts) == 1 or folder.parent.name in (parts[0], "input")]
    return only(found, f"input {'/'.join(parts[:2])!r}", "Attach it to this notebook.").joinpath(*parts[2:])
