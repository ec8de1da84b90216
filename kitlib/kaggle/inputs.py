"""How what a notebook's parameters name gets to Kaggle: attached, copied into a dataset, or refused."""

import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kitlib.base.errors import KitError
from kitlib.competition.reader import read_competition
from kitlib.files.annotations import annotated_files
from kitlib.kaggle.datasets import Dataset, by_content
from kitlib.recipes import Recipe, apply_variation, get_recipe

_PATH_NAMES = re.compile(r".*_dirs?|weights|pseudo_labels|strong_labels|notebook|model|class_map")
_REFERENCE = re.compile(r"([\w-]+/[\w-]+)(/.*)?", re.ASCII)
# Of a folder, only these travel. A run's probe.npz holds training audio.
_FOLDER_FILES = {
    "weights": ["run.json", "seen.json", "model.safetensors"],
    "pseudo_labels": ["pseudo.json", "labels.npz"],
}


@dataclass
class Inputs:
    """What a kernel attaches. New datasets are built in `parent`."""

    parent: Path
    user: str
    kernels: list[str]
    datasets: list[str]
    competitions: list[str] = field(default_factory=list)
    uploads: list[Dataset] = field(default_factory=list)

    def translate(self, name: str, value: Any) -> Any:
        """A parameter's value as it has to be on Kaggle."""
        if isinstance(value, dict) and name != "edition":
            return {key: self.translate(str(key), inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self.translate(name, inner) for inner in value)
        if not (isinstance(value, str) and value and _PATH_NAMES.fullmatch(name)) or value.startswith("/kaggle/"):
            return value
        path = Path(value).expanduser()
        if name == "work_dir":
            raise KitError("Leave work_dir empty: Kaggle keeps only what is written to /kaggle/working.")
        if name in ("data_dir", "competition_dirs"):
            slug = read_competition(path).edition.slug if (path / "sample_submission.csv").exists() else value
            if re.fullmatch(r"[a-z0-9-]+", slug) and (
                slug != value or value.startswith("birdclef-") or not path.exists()
            ):
                self.competitions.append(slug)
                return slug
        if path.exists():
            return self._copy(name, path)
        if not (reference := _REFERENCE.fullmatch(value)) or Path(path.parts[0]).is_dir():
            raise KitError(f"{name}={value!r} is neither a path here nor the owner/slug of something on Kaggle.")
        if reference[1] not in self.kernels + self.datasets:
            (self.kernels if name == "run_dirs" else self.datasets).append(reference[1])
        return value

    def _copy(self, name: str, path: Path) -> str:
        if name == "weights" and path.suffix == ".safetensors" and (path.parent / "run.json").exists():
            if path.name != "model.safetensors":
                raise KitError(f"{path} is not that run's exported model. Give `weights` the run's folder.")
            path = path.parent  # what the run has seen travels with its weights
        if name in ("weights", "model", "class_map", "notebook", "strong_labels") and path.is_file():
            file = name + (".pt" if path.suffix in (".tar", ".zip") else path.suffix)  # Kaggle would unpack those
            return f"{self._upload(name, {file: path})}/{file}"
        if name in _FOLDER_FILES:
            files = {file: path / file for file in _FOLDER_FILES[name]}
            if missing := [file for file in files if not files[file].is_file()]:
                raise KitError(f"{path} cannot serve as {name}: it has no {missing[0]}.")
            return self._upload(name, files)
        if name == "noise_dir":
            return self._upload("noise", _noise_files(path))
        raise KitError(f"{name}={path} is on this machine only. Give the owner/slug of a Kaggle dataset or notebook.")

    def _upload(self, what: str, files: dict[str, Path]) -> str:
        dataset = by_content(self.parent, self.user, what, files)
        if dataset not in self.uploads:
            self.uploads.append(dataset)
        return dataset.id

    def add_pretrained(self, recipes: Iterable[Recipe]) -> None:
        """Fetch the recipes' pretrained weights here, and lay them out as the caches that timm and torch read."""
        names, files = sorted({recipe.predictor for recipe in recipes if recipe.pretrained}), dict[str, Path]()
        with tempfile.TemporaryDirectory() as scratch:
            for name in names:
                files |= {f"cache/hub/{file}": path for file, path in _cache_files(name, Path(scratch)).items()}
            if files:
                self._upload("pretrained", files)


def _noise_files(folder: Path) -> dict[str, Path]:
    """The audio of a folder, and the tables of calls that are named after it."""
    files, folder = annotated_files(folder), folder.parent if folder.is_file() else folder
    around = {parent for file in files for parent in file.resolve().parents}
    if inside := [parent for parent in around if (parent / "sample_submission.csv").exists()]:
        raise KitError(f"noise_dir holds audio of the competition in {inside[0]}, which must not be uploaded.")
    tables = [table for own in files.values() for table in own]
    return {f"noise/{path.relative_to(folder).as_posix()}": path for path in [*files, *tables]}


def _cache_files(predictor: str, scratch: Path) -> dict[str, Path]:
    # Seconds to import, and only needed here.
    import timm
    from huggingface_hub import hf_hub_download

    from kitlib.models import panns

    if predictor in panns.PUBLISHED:
        path = panns.download(predictor)
        return {f"checkpoints/{path.name}": path}
    try:
        repository = timm.get_pretrained_cfg(predictor, allow_unregistered=False).hf_hub_id  # type: ignore[union-attr]
        path = Path(hf_hub_download(str(repository), "model.safetensors"))
    except Exception as error:  # the hub's errors share no other base
        raise KitError(f"The pretrained {predictor!r} cannot be had: {error}. Give `weights` a local file.") from error
    model, _, revision, _ = path.parts[-4:]
    (scratch / model).write_text(revision)
    return {"/".join(path.parts[-4:]): path, f"{model}/refs/main": scratch / model}


def recipes_to_start(parameters: dict[str, Any]) -> list[Recipe]:
    """The recipes of a training notebook's runs, other than those that start from `weights`. All are checked."""
    recipes = []
    for variation in (parameters.get("variations") or {"": {}}).values():
        run = apply_variation(parameters, variation)
        recipe = get_recipe(run["recipe"] or "cpu", **run["overrides"])
        recipes += [] if run.get("weights") else [recipe]
    return recipes
