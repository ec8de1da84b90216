"""Stored things: format versions, atomic replacement, and paths that stay inside their folder."""

import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from kitlib.base.errors import KitError, listing

StrPath = str | os.PathLike[str]
FORMAT = 1
_PARTIAL = ".partial-"
_FULL_BYTES = 1 << 16
_SAMPLE_BYTES = 1 << 12
_ESCAPES = re.compile(r"^[/\\]|^[A-Za-z]:|(^|[/\\])\.\.([/\\]|$)|\x00")


def as_paths(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """One path or several, with `~` expanded."""
    return [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def relative_name(name: str, source: object) -> str:
    """`name` with forward slashes, if it cannot lead outside the folder it is relative to."""
    if not name or _ESCAPES.search(name):
        raise KitError(f"{source}: the path {name!r} is empty or leads outside its folder.")
    return name.replace("\\", "/")


def plain_name(name: object, kind: str) -> str:
    """`name`, if it can serve as the name of one folder."""
    if not re.fullmatch(r"\w[\w.+=, -]{0,99}", str(name)):
        raise KitError(f"The {kind} name {name!r} must be 1 to 100 letters, digits, spaces or characters of ._+=,-")
    return str(name)


def refuse_inside(target: StrPath, data_dir: StrPath) -> None:
    """Raise if writing `target` would write into the data folder."""
    if Path(target).resolve().is_relative_to(Path(data_dir).resolve()):
        raise KitError(f"{target} is inside the data folder {data_dir}, which is only ever read. Choose another place.")


def fingerprint(value: Any) -> str:
    """A short digest of bytes, or of anything that JSON can hold."""
    content = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def file_digest(path: StrPath) -> str:
    """The SHA-256 of a file, in hexadecimal."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_version(path: StrPath) -> list[object]:
    """What tells a cache one file from another, and from itself after an edit.

    Recorders on one schedule write equal names, sizes and times to their cards, so some of the content counts too.
    """
    path = Path(path).absolute()
    if not path.is_file():
        return [str(path)]
    status = path.stat()
    return [str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, content_sample(path)]


def content_sample(path: StrPath) -> str:
    """A digest of four blocks of a file, from its start to its end. Empty if it cannot be read."""
    with suppress(OSError), Path(path).open("rb", buffering=0) as file:  # reading it as audio names the fault
        last = max(0, file.seek(0, os.SEEK_END) - _SAMPLE_BYTES)
        samples = b""
        for third in range(4):
            file.seek(third * last // 3)
            samples += file.read(_SAMPLE_BYTES)
        return fingerprint(samples)
    return ""


@contextmanager
def atomic_file(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once it is written in full."""
    path = Path(path)
    scratch = path.with_name(f"{_PARTIAL}{uuid.uuid4().hex}{path.suffix}")  # two processes may write one file
    try:
        with _naming_a_full_disk(path, scratch):
            path.parent.mkdir(parents=True, exist_ok=True)
            scratch.touch()
            usual = scratch.stat().st_mode
            yield scratch
            with suppress(OSError):  # a memory card knows no modes
                scratch.chmod(usual)  # safetensors writes files that only their owner can read
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def _naming_a_full_disk(target: Path, scratch: Path) -> Iterator[None]:
    try:
        yield
    except KitError:
        raise
    except Exception as error:  # each library has an error of its own for this, and few name the file
        stated = any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        if not stated and not (scratch.exists() and shutil.disk_usage(scratch).free < _FULL_BYTES):
            raise
        if written := [path for path in scratch.rglob("*") if path.is_file()]:
            target /= max(written, key=lambda path: path.stat().st_mtime_ns).relative_to(scratch)
        raise KitError(f"{target} could not be written, because the disk is full: {error}") from error


@contextmanager
def atomic_folder(folder: StrPath, kind: str) -> Iterator[Path]:
    """Yield a scratch folder that replaces `folder` once it is written in full.

    Only a folder of the same `kind`, marked by `<kind>.json`, is ever replaced. Files in it that the new
    version does not have are the user's, and move along.
    """
    folder = Path(folder).resolve()
    with lock(folder):
        yield from _replace_folder(folder, kind)


def _replace_folder(folder: Path, kind: str) -> Iterator[Path]:
    recover(folder)
    for leftover in folder.glob(f"{_PARTIAL}*"):  # of a writer that was killed
        leftover.unlink(missing_ok=True)
    present = {path.name for path in folder.glob("*")} - {"dataset-metadata.json", ".DS_Store", ".ipynb_checkpoints"}
    if folder.is_file() or (present and f"{kind}.json" not in present):
        raise KitError(f"{folder} is not a {kind} folder, and holds {listing(sorted(present))}. Use an empty one.")
    scratch, previous = folder.with_name(f".{folder.name}.partial"), folder.with_name(f".{folder.name}.previous")
    for leftover in (scratch, previous):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        with _naming_a_full_disk(folder, scratch):
            scratch.mkdir(parents=True)
            yield scratch
        if folder.exists():
            ours = _read_json(folder / f"{kind}.json").get("files", []) if present else []
            for path in folder.iterdir():
                if path.name not in ours and not (scratch / path.name).exists():
                    (shutil.copytree if path.is_dir() else shutil.copy2)(path, scratch / path.name)
            folder.rename(previous)
        scratch.rename(folder)
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def recover(folder: Path) -> None:
    """Put a folder back whose replacement was killed between its two renames."""
    previous = folder.with_name(f".{folder.name}.previous")
    if previous.exists() and not folder.exists():
        with suppress(filelock.Timeout), lock(folder).acquire(timeout=0):  # its writer may be alive after all
            previous.rename(folder)


def lock(path: Path) -> filelock.BaseFileLock:
    """Keeps other processes from changing a file or folder. It ends with its process, however that ends."""
    path = path.resolve()
    return filelock.FileLock(path.with_name(f".{path.name}.lock"), is_singleton=True)


def write_text(path: StrPath, text: str) -> None:
    """Replace a file by UTF-8 text. In a file name that is not Unicode, the odd bytes become question marks."""
    with atomic_file(path) as scratch:
        scratch.write_bytes(text.encode(errors="replace"))


def write_document(path: StrPath, content: dict[str, Any]) -> None:
    """Write JSON with the format version."""
    write_text(path, json.dumps({"format": FORMAT, **content}, indent=1))


def write_manifest(folder: Path, kind: str, content: dict[str, Any]) -> None:
    """Finish a folder from `atomic_folder`: write `<kind>.json`, listing the files that belong to it."""
    write_document(folder / f"{kind}.json", {**content, "files": sorted(path.name for path in folder.iterdir())})


def read_document(path: StrPath) -> dict[str, Any]:
    """Read JSON that `write_document` wrote, without its format version."""
    content = _read_json(Path(path))
    version = content.pop("format", None)
    if version != FORMAT:
        raise KitError(f"{path} has format {version!r}; this kitlib reads format {FORMAT}. Is it from a newer kitlib?")
    return content


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise KitError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise KitError(f"{path} is damaged: {error}") from error
