"""What a long context costs: each run's macro AUC in chunks of several lengths, against excerpt by excerpt.

python tests/benchmarks/context.py DATA WORK RUN_DIR ...
"""

import sys

import kitlib
from kitlib.ensemble.compare import bootstrap
from kitlib.ensemble.heldout import hold_out
from kitlib.ensemble.tuning import fit
from kitlib.inference.run import Run, find_runs
from kitlib.inference.windows import Rule


def chunked(run, **changes):
    return Run(run.folder, run.info | {"network": run.info["network"] | changes | {"softmax": False}})  # no rivalry


data, work, *run_dirs = sys.argv[1:]
competition = kitlib.read_competition(data)
for run in find_runs(run_dirs):
    by_excerpt = chunked(run, context_s=run.spec.excerpt_s, margin_s=0)
    ways = {f"as exported ({run.spec.context_s:g} s)": chunked(run), "the whole file": chunked(run, context_s=600)}
    for seconds in sorted({5, 20, 30} - {run.spec.excerpt_s}):
        ways[f"excerpts of {seconds} s"] = chunked(run, context_s=seconds, excerpt_s=seconds, margin_s=0)
    held = hold_out(competition, [by_excerpt], work).judged_by("macro_auc")
    print(f"{run.name}: {fit(held, [0], Rule()).score:.3f} in excerpts of {run.spec.excerpt_s:g} s, on {held}")
    for name, variant in ways.items():
        change = bootstrap(hold_out(competition, [variant, by_excerpt], work, join_folds=False).judged_by("macro_auc"))
        print(f"  {name}: {change.difference:+.4f} (95% interval {change.low:+.3f} to {change.high:+.3f})", flush=True)
