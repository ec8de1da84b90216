"""Where a notebook's data and results are, on Kaggle and elsewhere."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kitlib.competition.demo import make_demo
from kitlib.competition.reader import Competition, read_competition
from kitlib.storage import StrPath, refuse_inside


def open_workspace(
    data_dir: StrPath, work_dir: StrPath, edition: dict[str, Any] | None = None
) -> tuple[Competition, Path]:
    """The competition and the work folder that a notebook's parameters name.

    An empty `data_dir` means the generated demo, and an empty `work_dir` means `./work`.
    """
    work = Path(work_dir or "work").expanduser().absolute()
    competition = read_competition(data_dir or make_demo(work / "demo-data"), **(edition or {}))
    refuse_inside(work, competition.folder)
    work.mkdir(parents=True, exist_ok=True)
    return competition, work


def run_folders(run_dirs: Sequence[StrPath], work: Path) -> list[Path]:
    """Where to look for runs: `run_dirs`, or by default the work folder."""
    return [
        Path(folder).expanduser() for folder in ([run_dirs] if isinstance(run_dirs, str) else run_dirs) if folder
    ] or [work]


def earlier_result(name: str, work: Path) -> Path:
    """Where another notebook left `name`, such as "blend.json"."""
    return work / name


def input_path(value: StrPath) -> Path | None:
    """The file or folder that a parameter such as `noise_dir` names; None if it is empty."""
    return Path(value).expanduser() if value else None


def training_minutes(max_minutes: float | None, sized_by_time: bool) -> float | None:
    """The time limit to train under."""
    return max_minutes


def templates() -> Path:
    """The folder that holds the kit's notebooks/, datasets/ and submission/."""
    return Path(__file__).parents[1]
