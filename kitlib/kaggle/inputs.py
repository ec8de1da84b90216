"""How what a notebook's parameters name gets to Kaggle: attached, copied into a dataset, or refused."""

import re
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kitlib.base.errors import KitError
from kitlib.competition.editions import Edition, read_edition
from kitlib.competition.origins import declared_marks
from kitlib.files import hub, mounts
from kitlib.inference.run import Run
from kitlib.kaggle import contents
from kitlib.kaggle.datasets import Dataset, by_content
from kitlib.recipes import Recipe

_FILE_NAMES = "weights|strong_labels|corrections|postprocess_file|notebook|model|labels|class_map"
_PATH_NAMES = re.compile(rf".*_dirs?|pseudo_labels|{_FILE_NAMES}")
_REFERENCE = re.compile(r"([\w-]+/[\w-]+)(/.*)?", re.ASCII)
# owner/model/framework/variation/version. Only the framework tells it from a path in a dataset.
_MODEL = re.compile(r"([\w.-]+/[\w.-]+/(?i:onnx|other|pytorch|keras|jax|tflite|tensorflow[12])/[\w.-]+/\d+)(/.*)?")


@dataclass
class Inputs:
    """What a kernel attaches. New datasets are built in `parent`."""

    parent: Path
    user: str
    kernels: list[str]
    datasets: list[str]
    internet: bool = False
    edition: dict[str, Any] = field(default_factory=dict)  # the parameter, which describes `data_dir`
    models: list[str] = field(default_factory=list)
    competitions: list[str] = field(default_factory=list)
    uploads: list[Dataset] = field(default_factory=list)
    teachers: list[str] = field(default_factory=list)  # the names that `translate` has met
    settled: set[str] = field(default_factory=set)  # values that mean the right thing on Kaggle as they are

    def __post_init__(self) -> None:
        for reference in self.kernels + self.datasets:
            if not re.fullmatch(r"[\w-]+/[\w-]+", reference, re.ASCII):
                raise KitError(f"{reference!r} is not the owner/slug of something on Kaggle.")

    def translate(self, name: str, value: Any) -> Any:
        """A parameter's value as it has to be on Kaggle."""
        if isinstance(value, dict) and name != "edition":
            return {key: self.translate(str(key), inner) for key, inner in value.items()}
        if name in ("seen", "weights_seen") and value:
            entries = value if isinstance(value, list | tuple) else [value]
            return [file for entry in entries for file in _without_folder(entry)]
        if isinstance(value, list | tuple):
            return type(value)(self.translate(name, inner) for inner in value)
        if not (isinstance(value, str) and value) or value.startswith("/kaggle/"):
            return value
        if name in ("teacher", "teachers"):
            return self._teacher(value)
        if not _PATH_NAMES.fullmatch(name) or value in self.settled or (value.startswith("hf://") and self.internet):
            return value
        path = hub.download(value) if value.startswith("hf://") else Path(value).expanduser()
        if name in ("data_dir", "competition_dirs", "extra_dirs") and (slug := self._competition(name, value, path)):
            return slug
        return self._copy(name, path) if path.exists() else self._attach(name, value)

    def _competition(self, name: str, value: str, path: Path) -> str:
        """A slug, or a local copy, whose labels Kaggle's must equal. Empty for anything else."""
        settings = self.edition if name == "data_dir" else {}
        is_copy = (path / settings.get("sample_table", Edition.sample_table)).exists()
        slug = read_edition(path, settings)[0].replace(**settings).slug if is_copy else value
        if not re.fullmatch(r"[a-z0-9-]+", slug) or (
            path.exists() and not is_copy and not value.startswith("birdclef-")
        ):
            return ""
        self.competitions.append(slug)
        renamed = [settings[key] for key in ("train_table", "labels_table", "taxonomy_table") if key in settings]
        return f"{slug}@{mounts.tables_digest(path, renamed)}" if is_copy or any(path.glob("train*.csv")) else slug

    def _attach(self, name: str, value: str) -> str:
        if (
            not (reference := _MODEL.fullmatch(value) or _REFERENCE.fullmatch(value))
            or Path(value.split("/")[0]).is_dir()
        ):
            raise KitError(f"{name}={value!r} is neither a path here nor the owner/slug of something on Kaggle.")
        if reference.re is _MODEL:
            self.models.append(reference[1])
            return reference[1].lower() + (reference[2] or "")  # as it is mounted
        if reference[1] not in self.kernels + self.datasets:
            (self.kernels if name == "run_dirs" else self.datasets).append(reference[1])
        return value

    def _copy(self, name: str, path: Path) -> str:
        if name == "weights" and path.suffix == ".safetensors" and (path.parent / "run.json").exists():
            if path.name != "model.safetensors":
                raise KitError(f"{path} is not that run's exported model. Give `weights` the run's folder.")
            path = path.parent  # what the run has seen travels with its weights
        if name == "model" and path.is_file():
            from kitlib.files.onnx_graphs import copy_whole  # nothing else here needs the onnx package

            with tempfile.TemporaryDirectory() as scratch:
                copy_whole(path, whole := Path(scratch, "model.onnx"))
                return f"{self.upload(name, {whole.name: whole})}/{whole.name}"
        if re.fullmatch(_FILE_NAMES, name) and path.is_file():
            file = name + (".pt" if path.suffix in (".tar", ".zip") else path.suffix)  # Kaggle would unpack those
            return f"{self.upload(name, {file: path})}/{file}"
        if name == "weights":  # deep enough not to be found as a run: it cannot score
            place = f"start/{path.absolute().name}"
            files = {f"{place}/{file}": source for file, source in contents.folder_files(name, path).items()}
            return f"{self.upload(name, files)}/{place}"
        if name == "pseudo_labels":
            return self.upload(name, contents.folder_files(name, path))
        sample = self.edition.get("sample_table", Edition.sample_table)
        if name == "noise_dir":
            return self.upload("noise", contents.noise_files(path, sample))
        if name == "extra_dirs":
            return f"{self.upload('extra', contents.extra_files(path.absolute(), sample))}/extra/{path.absolute().name}"
        raise KitError(f"{name}={path} is on this machine only. Give the owner/slug of a Kaggle dataset or notebook.")

    def _teacher(self, value: str) -> str:
        if Path(value, "run.json").exists():
            run = Run.open(value)
            self.upload("teachers", contents.run_files([run]))
            return run.name
        self.teachers.append(value)
        return value

    def add_teachers(self, work: Path, made_there: Iterable[str]) -> None:
        """Send the teachers that the parameters name and `work` has. The others must come from what is attached."""
        for name in sorted(set(self.teachers) - set(made_there)):
            if files := contents.teacher_files(name, work):
                self.upload("teachers", files)
            elif not self.kernels + self.datasets:
                raise KitError(f"The teacher {name!r} is not in {work}. Attach the notebook that made it with --after.")

    def add_pretrained(self, recipes: Iterable[Recipe]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            files = {
                f"cache/hub/{file}": path
                for name in {recipe.predictor for recipe in recipes if recipe.pretrained}
                for file, path in contents.pretrained_files(name, Path(scratch)).items()
            }
            if files:
                self.upload("pretrained", files)

    def upload(self, what: str, files: contents.Files) -> str:
        dataset = by_content(self.parent, self.user, what, files)
        if dataset not in self.uploads:
            self.uploads.append(dataset)
        return dataset.id


def _without_folder(seen: object) -> list[object]:
    """Something that a model has seen, or where its recordings are from if it is a local folder."""
    is_folder = "/" in str(seen) and Path(str(seen)).is_dir()
    return [*sorted(declared_marks(str(seen)))] if is_folder else [seen]
