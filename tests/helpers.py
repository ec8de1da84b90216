"""What several test files need."""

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


def run_notebook(name, folder, /, **parameters):
    """Execute `name` (such as "notebooks/03_train.ipynb") in `folder`, and return all the text that it showed."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    parameters = {key: str(value) if isinstance(value, Path) else value for key, value in parameters.items()}
    executed = papermill.execute_notebook(
        ROOT / name, Path(folder, f"executed-{Path(name).name}"), parameters, cwd=folder, progress_bar=False
    )
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    return "\n".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)
