"""What several test files need."""

from pathlib import Path

import papermill

ROOT = Path(__file__).parents[1]


def run_notebook(name, folder, /, **parameters):
    """Execute `name` (such as "notebooks/03_train.ipynb") in `folder`, and return all the text that it showed."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    parameters = {key: str(value) if isinstance(value, Path) else value for key, value in parameters.items()}
    executed = papermill.execute_notebook(
        ROOT / name, Path(folder, f"executed-{Path(name).name}"), parameters, cwd=folder, progress_bar=False
    )
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    return "\n".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)
