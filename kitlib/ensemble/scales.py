"""The scale of each member's logits, so that unlike members can be averaged."""

import numpy as np

from kitlib.competition.folds import seeded_sample
from kitlib.competition.reader import Competition
from kitlib.files import audio
from kitlib.files.storage import StrPath
from kitlib.inference.postprocessing import PostProcessing
from kitlib.inference.run import Run
from kitlib.inference.stored import stored_timelines

_SPREAD_FILES, _SPREAD_WINDOWS = 32, 2


def logit_spreads(competition: Competition, runs: dict[str, Run], work_dir: StrPath) -> dict[str, float]:
    """How much each run's logits vary over the first windows of some soundscapes. No label is looked at.

    Networks that were trained with one loss are calibrated alike, and are averaged as they are.
    """
    kinds = {
        run.digest if run.spec.output else run.info["custom"].get("loss", run.info["recipe"]["loss"])
        for run in runs.values()
    }
    if len(kinds) < 2:
        return {}
    window_s = competition.edition.window_s
    files = competition.soundscapes if len(competition.soundscapes) > 3 else competition.recordings
    wanted = dict.fromkeys(seeded_sample(files, _SPREAD_FILES)["path"], list(runs.values()))

    def opening(path: str) -> tuple:
        return "opening", lambda: audio.read_excerpt(path, 0, _SPREAD_WINDOWS * window_s)

    found, spreads = [lines for _, lines in stored_timelines(wanted, work_dir, window_s, opening)], {}
    for name, run in runs.items() if found else ():
        logits = np.concatenate([PostProcessing().logits(lines[run].condensed(window_s)) for lines in found])
        spreads[name] = round(float(logits[:, : len(run.spec.classes)].std(axis=0).mean()), 4)
    return spreads if all(spreads.values()) else {}
