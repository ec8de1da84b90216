"""Folders for `kaggle datasets create`. Each is built from a list of files, and holds nothing else."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import nbformat
import onnxruntime

from kitlib import workspace
from kitlib.base.errors import KitError, listing
from kitlib.files.notebooks import read_notebook
from kitlib.files.storage import atomic_folder, file_digest, fingerprint, read_document, write_manifest
from kitlib.inference.bundle import Bundle
from kitlib.kaggle import kitlib_setup

PYTHONS = ("3.12", "3.13")
# Kaggle drops +, and refuses a whole dataset for &, @, ', [ and others, at any depth. It has published no list.
_ODD = re.compile(r"[^\w .=/-]", re.ASCII)
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_27_x86_64", "manylinux2014_x86_64")


class Dataset(NamedTuple):
    folder: Path
    id: str
    fixed: bool = False  # named after its content, so that one upload is enough


def check_slug(slug: str) -> str:
    """`slug`, if Kaggle takes it as both a slug and a title. The server derives the one from the other."""
    if not (6 <= len(slug) <= 50 and re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", slug)):
        raise KitError(f"{slug!r} cannot be a Kaggle slug: use 6 to 50 small letters, digits and single hyphens.")
    return slug


def build(folder: Path, user: str, files: Mapping[str, Path], kind: str = "kitlib", **about: object) -> Dataset:
    """Fill `folder` with copies of `files`, by their names there, and with metadata for a private dataset."""
    if not re.fullmatch(r"[A-Za-z0-9][\w-]*", user, re.ASCII):
        raise KitError(f"{user!r} is not a Kaggle user name. Give the one in the address of your profile.")
    tops = {Path(name).parts[0] for name in files}
    if odd := sorted(filter(_ODD.search, files)):
        raise KitError(f"Kaggle changes or refuses file names with characters such as +, & or @: {listing(odd)}.")
    if len(str(folder.absolute() / max(tops, key=len))) > 240:
        raise KitError(f"The kaggle CLI cannot upload from a path as long as {folder}. Work in a shorter one.")
    slug = check_slug(folder.name)
    metadata = {"id": f"{user}/{slug}", "title": slug, "licenses": [{"name": "other"}]}
    with atomic_folder(folder, kind) as scratch:
        for name, source in files.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, scratch / name)
        if f"{kind}.json" not in files:
            write_manifest(scratch, kind, about)
        (scratch / "dataset-metadata.json").write_text(json.dumps(metadata, indent=2) + "\n")
    if strangers := sorted({path.name for path in folder.iterdir()} - tops - {f"{kind}.json", "dataset-metadata.json"}):
        raise KitError(f"{folder} holds files that would be uploaded with it: {listing(strangers)}. Move them out.")
    return Dataset(folder, f"{user}/{slug}")


def by_content(parent: Path, user: str, what: str, files: Mapping[str, Path]) -> Dataset:
    """A dataset that is named after its content: kernels share it, and never see it change.

    Files whose names Kaggle might refuse travel under others, and `mounts.resolve` shows them under their own.
    """
    digest = fingerprint({name: file_digest(path) for name, path in files.items()})[:8]
    renamed = {f"renamed/{fingerprint(name)}": name for name in files if _ODD.search(name)}
    plain = {name: path for name, path in files.items() if not _ODD.search(name)}
    plain |= {stand_in: files[name] for stand_in, name in renamed.items()}
    folder = parent / f"kitlib-{what.replace('_', '-')}-{digest}"
    return build(folder, user, plain, renamed=renamed)._replace(fixed=True)


def bundle(project: Path, user: str, bundle_dir: Path) -> Dataset:
    paths = [bundle_dir / "bundle.json", *(path for member in Bundle.open(bundle_dir).networks for path, _ in member)]
    return build(project / "datasets" / "kitlib-bundle", user, {path.name: path for path in paths}, "bundle")


def runtime(project: Path, user: str) -> list[Dataset]:
    """The library and the wheels, which every kernel attaches."""
    return [
        library(project / "datasets" / "kitlib-library", user),
        wheels(project / "datasets" / "kitlib-wheels", user),
    ]


def packages() -> dict[str, str]:
    """What Kaggle's image may lack, in the versions that checked the exports here."""
    return {name: _version(name) for name in kitlib_setup.UNPINNED} | kitlib_setup.PINNED


def _version(package: str) -> str:
    """ONNX Runtime may be installed under another name, such as onnxruntime-gpu."""
    return onnxruntime.__version__ if package == "onnxruntime" else importlib.metadata.version(package)


def library(folder: Path, user: str) -> Dataset:
    package = Path(workspace.__file__).parent
    with tempfile.TemporaryDirectory() as scratch:
        # The CLI skips sub-folders and Kaggle unpacks a .zip at varying depth, but a .whl stays whole.
        with zipfile.ZipFile(
            Path(scratch, "kitlib.whl"), "w", zipfile.ZIP_DEFLATED, strict_timestamps=False
        ) as archive:
            for path in sorted([*package.rglob("*.py"), *package.rglob("*.pyi"), *package.rglob("*.npz")]):
                archive.write(path, path.relative_to(package.parent))
            for name in ("notebooks/03_train.ipynb", "submission/inference.ipynb"):  # for 08_sweep and 07_package
                archive.writestr(
                    f"kitlib/templates/{name}", nbformat.writes(read_notebook(workspace.templates() / name))
                )
        files = {"kitlib.whl": Path(scratch, "kitlib.whl"), "kitlib_setup.py": package / "kaggle" / "kitlib_setup.py"}
        return build(folder, user, files)


def wheels(folder: Path, user: str) -> Dataset:
    if attached := kitlib_setup.attached("kitlib-wheels"):  # this session runs on those, and may be offline
        return build(folder, user, {path.name: path for path in attached[0].glob("*.whl")})
    return _download(folder, user, [f"{name}=={version}" for name, version in packages().items()])


def gpu_wheels(project: Path, user: str) -> Dataset:
    """ONNX Runtime's GPU build. It has 550 MB, so it is apart from the wheels that every kernel attaches."""
    slug = f"kitlib-gpu-wheels-{fingerprint([PYTHONS, kitlib_setup.GPU_RUNTIME])[:8]}"
    return _download(project / "datasets" / slug, user, [kitlib_setup.GPU_RUNTIME])._replace(fixed=True)


def _download(folder: Path, user: str, pins: list[str]) -> Dataset:
    wanted = [*PYTHONS, *pins]
    earlier = read_document(folder / "kitlib.json") if (folder / "kitlib.json").exists() else {}
    if earlier.get("wanted") == wanted and all((folder / name).exists() for name in earlier["files"]):
        return build(folder, user, {name: folder / name for name in earlier["files"]}, wanted=wanted)
    with tempfile.TemporaryDirectory() as scratch:
        for python in PYTHONS:
            options = [f"--python-version={python}", *(f"--platform={name}" for name in _PLATFORMS), "--dest", scratch]
            command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", *options, *pins]
            if (pip := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise KitError(f"The wheels for Kaggle's Python {python} could not be downloaded:\n{pip.stderr[-800:]}")
        return build(folder, user, {path.name: path for path in Path(scratch).iterdir()}, wanted=wanted)
