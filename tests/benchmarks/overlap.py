"""The `overlap` step, which pools the same logits again, against running the network on shifted audio.

python tests/benchmarks/overlap.py DATA RUN_DIR ...

Each run is scored on the labelled soundscapes of DATA that it has not seen.
"""

import sys

import numpy as np

import kitlib
from kitlib.competition.labels import label_matrix
from kitlib.competition.metrics import macro_auc
from kitlib.files import audio
from kitlib.inference.chunks import compute_timelines
from kitlib.inference.postprocessing import PostProcessing, pool_windows
from kitlib.inference.timeline import count_windows


def ways(network, samples):
    """(windows, classes) logits by each way."""
    count = count_windows(len(samples) / audio.RATE, 5)
    plain, shifted = (compute_timelines([network], [part])[0] for part in (samples, samples[5 * audio.RATE // 2 :]))
    alone, again = (pool_windows(plain, count, 5, PostProcessing(overlap=step)).windows for step in (False, True))
    between = np.vstack([alone[:1], pool_windows(shifted, count - 1, 5, PostProcessing()).windows, alone[-1:]])
    return {"none": alone, "pooled again": again, "second view": alone / 2 + (between[:-1] + between[1:]) / 4}


competition = kitlib.read_competition(sys.argv[1])
for run in kitlib.find_runs(sys.argv[2:]):
    new = competition.soundscapes[~competition.soundscapes["id"].isin(run.seen)]
    windows = competition.whole_windows().merge(new[["path"]])
    found = {path: ways(run.network(), audio.load(path)) for path in windows["path"].unique()}
    truth, rows = label_matrix(windows["labels"], run.spec.classes), list(zip(windows["path"], windows["start"] // 5))
    scores = {
        way: macro_auc(truth, np.array([found[path][way][int(row)] for path, row in rows]))
        for way in ("none", "pooled again", "second view")
    }
    print(f"{run.name}, {len(rows)} windows:", ", ".join(f"{way} {score:.3f}" for way, score in scores.items()))
