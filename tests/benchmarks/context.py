"""What a long context costs: each run's macro AUC in chunks of several lengths, against excerpt by excerpt.

python tests/benchmarks/context.py DATA WORK RUN_DIR ...
"""

import sys
import tempfile
from pathlib import Path

import kitlib
from kitlib.ensemble.compare import bootstrap
from kitlib.ensemble.oof import predict_oof
from kitlib.ensemble.tuning import fit
from kitlib.inference.postprocessing import PostProcessing
from kitlib.inference.run import Run, find_runs


def chunked(run, **changes):
    link = Path(tempfile.mkdtemp(), run.name + "".join(map(str, changes.values())))  # a member needs its own name
    link.symlink_to(run.folder)
    return Run(link, run.info | {"network": run.info["network"] | changes | {"softmax": False}})  # no rivalry


data, work, *run_dirs = sys.argv[1:]
competition = kitlib.read_competition(data)
for run in find_runs(run_dirs):
    by_excerpt = chunked(run, context_s=run.spec.excerpt_s, margin_s=0)
    ways = {f"as exported ({run.spec.context_s:g} s)": chunked(run), "the whole file": chunked(run, context_s=600)}
    for seconds in sorted({5, 20, 30} - {run.spec.excerpt_s}):
        ways[f"excerpts of {seconds} s"] = chunked(run, context_s=seconds, excerpt_s=seconds, margin_s=0)
    oof = predict_oof(competition, [by_excerpt], work).judged_by("macro_auc")
    auc = fit(oof, oof.members, PostProcessing())[1]
    print(f"{run.name}: {auc:.3f} in excerpts of {run.spec.excerpt_s:g} s, on {oof}")
    for name, variant in ways.items():
        pair = [variant, by_excerpt]
        oof = predict_oof(competition, pair, work, members=[run.name for run in pair])
        change = bootstrap(oof.judged_by("macro_auc"))
        print(f"  {name}: {change.difference:+.4f} (95% interval {change.low:+.3f} to {change.high:+.3f})", flush=True)
