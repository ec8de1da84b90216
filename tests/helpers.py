"""What several test files need."""

import shutil
import subprocess
from pathlib import Path

import nbformat
import papermill

ROOT = Path(__file__).parents[1]
OWN_MODEL = """
import torchaudio
from torch import nn


class Mine(nn.Module):
    def __init__(self, n_classes):
        super().__init__()
        self.mel = torchaudio.transforms.MelSpectrogram(32_000, n_fft=512, hop_length=512, n_mels=16)
        self.layers = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(), nn.Conv1d(16, n_classes, 3))

    def forward(self, waves):
        return self.layers(self.mel(waves).log1p()).amax(2)


own_parts["model"] = Mine
"""


def with_own_model(path):
    """Paste a small model into a copy of 03_train."""
    notebook = nbformat.read(path, 4)
    next(cell for cell in notebook.cells if "own_parts = " in cell.source).source += OWN_MODEL
    nbformat.write(notebook, path)


def copy_checkout(folder):
    """The library with its notebooks and build files, without what a user has staged."""
    for name in ("kitlib", "notebooks", "datasets", "submission"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "work", "*.whl"))
    for name in ("pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copyfile(ROOT / name, folder / name)
    return folder


def commit_all(folder):
    """Make a git repository of a folder."""
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add all"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True, capture_output=True)
    return folder


def with_test_files(demo, folder):
    """A copy of the demo as the scoring run sees it."""
    shutil.copytree(demo.folder, folder)
    for number, path in enumerate(demo.soundscapes["path"][:2]):
        shutil.copyfile(path, folder / "test_soundscapes" / f"BC2026_Test_000{number}_S01_20260201_050000.ogg")
    return folder


def run_notebook(name, folder, /, **parameters):
    """Execute `name` (such as "notebooks/03_train.ipynb") in `folder`, and return all the text that it showed."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    parameters = {key: str(value) if isinstance(value, Path) else value for key, value in parameters.items()}
    executed = papermill.execute_notebook(
        ROOT / name, Path(folder, f"executed-{Path(name).name}"), parameters, cwd=folder, progress_bar=False
    )
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    return "\n".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)
