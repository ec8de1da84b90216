"""Where a notebook's data and results are, on Kaggle and elsewhere."""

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
