"""Folders for `kaggle kernels push`, checked against Kaggle's limits, and the commands that send them."""

import json
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat

from kitlib import workspace
from kitlib.base.errors import KitError
from kitlib.files import mounts
from kitlib.files.notebooks import read_notebook, tagged
from kitlib.files.storage import StrPath, atomic_file, fingerprint, write_text
from kitlib.inference.bundle import Bundle
from kitlib.kaggle import datasets
from kitlib.kaggle.datasets import Dataset, check_slug

SOURCE_LIMIT = 1_000_000  # bytes
INFERENCE = Path("submission", "inference.ipynb")
_ANY_USER = "KAGGLE_USER"


@dataclass(frozen=True)
class Kernel:
    """A folder to push, with the datasets to upload first. `competition` is set if it is a submission."""

    folder: Path
    id: str
    datasets: list[Dataset]
    competition: str = ""

    def next_step(self, version: object = "VERSION") -> str:
        if not self.competition:
            return f"# To use its results, stage the next notebook with --after {self.id}, or download them:\n" + (
                shlex.join(["kaggle", "kernels", "output", self.id, "-p", f"work/{self.folder.name}"])
            )
        options = ["-k", self.id, "-v", str(version), "-f", "submission.csv", "-m", "kitlib"]
        lines = [
            "# Once it is complete, this enters the competition, and uses one of the day's submissions.",
            "# -v is the version that the push printed, and -f the file that the notebook writes on Kaggle.",
            shlex.join(["kaggle", "competitions", "submit", self.competition, *options]),
        ]
        return "\n".join(lines)

    def __str__(self) -> str:
        changing = [dataset for dataset in self.datasets if not dataset.fixed]
        lines = [
            "# Nothing has been sent. The first time:",
            *(f"kaggle datasets create -r zip -p {_shown(dataset.folder)}" for dataset in self.datasets),
            "# If they exist already, run these instead, or Kaggle goes on using the old ones:",
            *(f"kaggle datasets version -m update -r zip -p {_shown(dataset.folder)}" for dataset in changing),
            f"# Once `kaggle datasets status {self.id.partition('/')[0]}/NAME` says ready for each:",
            f"kaggle kernels push -p {_shown(self.folder)}",
        ]
        return "\n".join([*lines, "", self.next_step()])


def _shown(folder: Path) -> str:
    return shlex.quote(str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder))


def find_project(otherwise: Path) -> Path:
    """The checkout or `kitlib init` folder that the working directory is in."""
    return next((folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / INFERENCE).exists()), otherwise)


def describe(code_file: Path, user: str, slug: str, gpu: bool, internet: bool, fields: dict[str, Any]) -> str:
    """Check a notebook against what the server refuses, write its kernel-metadata.json, and return its id."""
    notebook = read_notebook(code_file)
    if (size := len(json.dumps(notebook))) >= SOURCE_LIMIT:
        raise KitError(f"{code_file} has {size:,} bytes without outputs; Kaggle takes fewer than {SOURCE_LIMIT:,}.")
    if not notebook.metadata.get("kernelspec", {}).get("name"):
        raise KitError(f"{code_file} has no kernelspec, so Kaggle cannot run it. Save it once from Jupyter.")
    kernel_id = f"{user}/{check_slug(slug)}"
    # The CLI turns the internet on unless told otherwise, and an id_no would win over the id.
    decided = {
        "id": kernel_id,
        "title": slug,
        "code_file": code_file.name,
        "language": "python",
        "kernel_type": "notebook",
        "is_private": True,
        "enable_gpu": gpu,
        "enable_tpu": False,
        "enable_internet": internet,
        **({"machine_shape": "NvidiaTeslaT4"} if gpu else {}),
    }
    others = {key: value for key, value in fields.items() if key not in {*decided, "id_no", "machine_shape"}}
    write_text(code_file.with_name("kernel-metadata.json"), json.dumps(decided | others, indent=2) + "\n")
    return kernel_id


def stage_submission(bundle_dir: StrPath, user: str, work: Path, postprocess: str = "") -> Kernel:
    """Fill datasets/ and submission/ of the project that we are in, or else of `work`. Sends nothing.

    `postprocess` is the blend's: the source of your own last step, which becomes a cell of the inference notebook.
    """
    project = find_project(work)
    bundle_dir = Path(bundle_dir).expanduser()
    blend = Bundle.open(bundle_dir).blend
    if blend.postprocess != (postprocess and fingerprint(postprocess)):
        raise KitError(f"{bundle_dir} was scored with another postprocess. Run 07_package again.")
    competition = blend.edition.slug
    if not competition:
        raise KitError(f'{bundle_dir} was made for no competition. Name one: edition={{"slug": ...}} in 05_ensemble.')
    uploads = [datasets.bundle(project, user, bundle_dir), *datasets.runtime(project, user)]
    code_file = project / INFERENCE
    stored = code_file.with_name("kernel-metadata.json")
    if not code_file.exists():
        code_file.parent.mkdir(exist_ok=True)
        shutil.copyfile(workspace.templates() / INFERENCE, code_file)
    _carry(postprocess, code_file)
    try:  # what the user added stays, such as a pinned image
        fields = dict(json.loads(stored.read_bytes())) if stored.exists() else {}
    except (ValueError, TypeError) as error:
        raise KitError(f"{stored} is damaged: {error}. Mend or delete it.") from error
    slugs = tuple(f"/{dataset.folder.name}" for dataset in uploads)
    added = [source for source in fields.get("dataset_sources", []) if not source.endswith(slugs)]
    fields |= {"dataset_sources": [dataset.id for dataset in uploads] + added, "competition_sources": [competition]}
    kernel_id = describe(code_file, user, "kitlib-submission", gpu=False, internet=False, fields=fields)
    return Kernel(code_file.parent, kernel_id, uploads, competition)


def save_runtime(work: Path, postprocess: str = "") -> None:
    """On Kaggle, put into a notebook's output what the offline run needs beside the bundle. Elsewhere, do nothing.

    That is the library and the wheels, as the CLI would upload them, and the inference notebook with `postprocess`.
    """
    if not mounts.on_kaggle():
        return
    datasets.library(work / "kitlib-library", _ANY_USER)
    datasets.wheels(work / "kitlib-wheels", _ANY_USER)
    shutil.copyfile(workspace.templates() / INFERENCE, work / INFERENCE.name)
    _carry(postprocess, work / INFERENCE.name)


def how_to_submit(work: Path, synthetic: bool = False) -> str:
    """The next step for the bundle in a work folder, on Kaggle or elsewhere."""
    if synthetic and not mounts.on_kaggle():
        return "This model knows only synthetic species. For one to submit, run this on a competition's data."
    if not mounts.on_kaggle():
        return f"To submit, run 07_package with your kaggle_user, and with work_dir {work}."
    return (
        "To submit:\n"
        "1. Save a version of this notebook, with all cells run. Download inference.ipynb from its output.\n"
        "2. Import that as a new notebook. Attach the competition and this notebook's output.\n"
        "3. Turn the internet and the GPU off there, save a version, and submit it."
    )


def _carry(postprocess: str, code_file: Path) -> None:
    """Put the source into the notebook's cell that is tagged `postprocess`, or take an earlier one out."""
    notebook = read_notebook(code_file)
    cells = tagged(notebook, "postprocess")
    if postprocess and not cells:
        raise KitError(f"{code_file} has no cell tagged `postprocess`. Delete it, and the kit's takes its place.")
    if cells and (postprocess or cells[0].metadata.pop("staged", False)):
        cells[0].source = postprocess.strip() or "postprocess = None"
        cells[0].metadata.update({"staged": True} if postprocess else {})
        with atomic_file(code_file) as scratch:
            nbformat.write(notebook, scratch)
