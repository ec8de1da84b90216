"""What a long context costs: runs scored in chunks of several lengths, against window by window.

python tests/benchmarks/context.py DATA WORK RUN_DIR ...
"""

import sys

import pandas as pd

import kitlib
from kitlib.ensemble.heldout import hold_out
from kitlib.ensemble.tuning import fit
from kitlib.inference.run import Run, find_runs
from kitlib.inference.windows import Rule

data, work, *run_dirs = sys.argv[1:]
competition, rows = kitlib.read_competition(data), {}
for run in find_runs(run_dirs):
    contexts = {
        "by window": {"context_s": 5, "margin_s": 0, "excerpt_s": 5},
        "its excerpt length": {"context_s": run.spec.excerpt_s},
        "whole file": {"context_s": 600},
    }
    rows[run.name] = {"excerpt_s": run.spec.excerpt_s}
    for name, changes in contexts.items():
        variant = Run(run.folder, run.info | {"network": run.info["network"] | changes})
        held = hold_out(competition, [variant], work).judged_by("macro_auc")
        rows[run.name] |= {"files": str(held), name: fit(held, [0], Rule())[1]}
print(pd.DataFrame.from_dict(rows, orient="index").round(4).to_string())
