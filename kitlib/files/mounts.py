"""What is attached to a Kaggle session, under either of the two mount layouts."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kitlib.base.errors import KitError, listing
from kitlib.files.storage import file_digest, fingerprint, read_document, relative_name

# The newer layout. The older one has every input at input/<slug>.
_PLACES = ("competitions/*/", "datasets/*/*/", "datasets/organizations/*/*/", "notebooks/*/*/", "models/*/*/")
_SLUG = re.compile(r"birdclef(-plus)?-?20\d\d")


def root() -> Path:
    return Path(os.environ.get("KITLIB_KAGGLE_ROOT", "/kaggle"))


def on_kaggle() -> bool:
    """Whether this is Kaggle, or a trial's imitation of it. Colab mounts datasets in /kaggle/input too."""
    is_announced = "KAGGLE_KERNEL_RUN_TYPE" in os.environ or "KITLIB_KAGGLE_ROOT" in os.environ
    return is_announced and (root() / "working").is_dir()


def scratch(folder: Path) -> Path:
    """Where to keep what can be made again: in `folder`, unless Kaggle would keep that as output or cannot write it."""
    unfit = root() if on_kaggle() else root() / "input"
    return Path(tempfile.gettempdir(), f"kitlib-{folder.name}") if folder.absolute().is_relative_to(unfit) else folder


def attached() -> list[Path]:
    """The folder of each attached input. Empty anywhere but on Kaggle."""
    inputs = root() / "input"
    older = [path for path in inputs.glob("*/") if path.name not in {place.split("/")[0] for place in _PLACES}]
    newer = [path for place in _PLACES for path in inputs.glob(place) if path.parent.name != "organizations"]
    return sorted(older + newer) if on_kaggle() else []


def competitions() -> list[Path]:
    """The newer layout tells them. In the older, they have a sample submission or a BirdCLEF's slug."""
    return [folder for folder in attached() if folder.parent.name == "competitions"] or [
        folder for folder in attached() if (folder / "sample_submission.csv").exists() or _SLUG.fullmatch(folder.name)
    ]


def only(found: list[Path], what: str, remedy: str) -> Path:
    """The one of `found`. A guess between several could cost a submission."""
    if len(found) != 1:
        seen = f"Found: {listing(found)}" if found else f"Attached: {listing(attached(), 10)}"
        raise KitError(f"This needs one attached {what}, not {len(found)}. {seen}. {remedy}")
    return found[0]


def tables_digest(competition: Path, renamed: Sequence[str] = ()) -> str:
    """Of the tables in a competition's folder that hold its labels, followed by the names of the `renamed` ones."""
    tables = [*competition.glob("train*.csv"), *(competition / name for name in ("taxonomy.csv", *renamed))]
    return ",".join([fingerprint({path.name: file_digest(path) for path in tables if path.exists()})[:8], *renamed])


def resolve(reference: str) -> Path:
    """Where a competition's slug, `owner/slug` or `owner/slug/path/below` is mounted.

    `slug@digest` is a competition that must have this `tables_digest`.
    """
    slug, _, digest = reference.partition("@")
    if digest and "/" not in slug:
        if tables_digest(folder := resolve(slug), digest.split(",")[1:]) != digest:
            raise KitError(
                f"This notebook was staged from a local copy of {slug} whose tables differ from Kaggle's. Stage it "
                f"with your changes as `corrections` and `extra_dirs`, and with {slug} in place of that folder."
            )
        return folder
    parts = Path(relative_name(reference, "An input")).parts
    named = [folder for folder in attached() if folder.name == parts[:2][-1]]
    found = [folder for folder in named if len(parts) == 1 or folder.parent.name in (parts[0], "input")]
    folder = only(found, f"input {'/'.join(parts[:2])!r}", "Attach it to this notebook.")
    return _under_own_names(folder).joinpath(*parts[2:])


def _under_own_names(folder: Path) -> Path:
    """Staging renames the files whose names Kaggle refuses. Links in scratch space give them their own again."""
    manifest = folder / "kitlib.json"
    if not (renamed := manifest.exists() and read_document(manifest).get("renamed")):
        return folder
    links = scratch(folder)
    for path in filter(Path.is_file, folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        link = links / relative_name(renamed.get(name, name), manifest)
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.exists():
            link.symlink_to(path)
    return links
