"""The scale of each member's logits, so that unlike members can be averaged."""

import numpy as np

from kitlib.competition.folds import seeded_sample
from kitlib.competition.reader import Competition
from kitlib.files import audio
from kitlib.files.storage import StrPath
from kitlib.inference.postprocessing import PostProcessing
from kitlib.inference.run import Run
from kitlib.scoring.stored import stored_timelines

_SPREAD_FILES = 32
_SPREAD_WINDOWS = 2
_LEARNT_SPREAD = 1.0  # trained models have about 1 to 3, and one that has hardly begun has 0.01


def logit_spreads(competition: Competition, runs: dict[str, Run], work_dir: StrPath) -> dict[str, float]:
    """How much each run's logits vary over the first windows of some soundscapes. No label is looked at.

    Blending divides a member's weight by this.
    Networks that were trained with one loss are calibrated alike, and are averaged as they are.
    """
    kinds = {
        run.digest if run.spec.output else run.info["custom"].get("loss", {}).get("source", run.info["recipe"]["loss"])
        for run in runs.values()
    }
    if len(kinds) < 2:
        return {}
    window_s = competition.edition.window_s
    files = competition.soundscapes if len(competition.soundscapes) > 3 else competition.recordings
    wanted = dict.fromkeys(seeded_sample(files, _SPREAD_FILES)["path"], list(runs.values()))

    def opening(path: str) -> tuple:
        return "opening", lambda: audio.read_excerpt(path, 0, _SPREAD_WINDOWS * window_s)

    found = [lines for _, lines in stored_timelines(wanted, work_dir, window_s, opening)]
    spreads = {}
    for name, run in runs.items() if found else ():
        logits = np.concatenate([PostProcessing().logits(lines[run].condensed(window_s)) for lines in found])
        spreads[name] = float(logits[:, : len(run.spec.classes)].std(axis=0).mean())
    return without_lifting_the_flat(spreads)


def without_lifting_the_flat(spreads: dict[str, float]) -> dict[str, float]:
    """Below the spread of a model that has learnt, a member counts the less the flatter it is.

    Such logits are not on another scale: they say little. Lifted, their level would replace the blend's.
    """
    floor = min(_LEARNT_SPREAD, max(spreads.values(), default=0) / 2)
    if floor < 1e-4:
        return {}
    return {name: round(max(spread, floor**2 / max(spread, floor / 1000)), 4) for name, spread in spreads.items()}
