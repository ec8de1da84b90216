"""What each training setting gives: the `cpu` recipe for a fixed number of steps, with one change at a time.

    python tests/benchmarks/ablation.py DATA WORK --sites S01 S02 --noise-dir NOISE [--only NAME ...]

No audio of `--sites` is trained on, and only their labelled soundscapes are scored. Finished runs are skipped.
"""

import argparse
import dataclasses
from pathlib import Path

import pandas as pd

import kitlib
from kitlib.ensemble.compare import bootstrap, step_table
from kitlib.ensemble.oof import predict_oof
from kitlib.ensemble.tuning import cross_fit, fit, score_by_halves
from kitlib.inference.postprocessing import PostProcessing
from kitlib.training.pseudo_labels import pseudo_label

CHANGES = {
    "base": {},
    "bce": {"loss": "bce"},
    "no-noise": {"noise_mix": 0},
    "no-median": {"median": "off"},
    "no-mixup": {"mixup": 0},
    "no-site-noise": {"site_noise": 0},
    "student": {"pseudo_share": 0.25},
    "presence-guided": {"presence_guided": True},
}


def at_sites(competition, keep):
    soundscapes = competition.soundscapes[keep]
    windows = competition.windows[competition.windows["file"].isin(soundscapes["file"])]
    return dataclasses.replace(competition, soundscapes=soundscapes, windows=windows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("work", type=Path)
    parser.add_argument("--sites", nargs="+", required=True)
    parser.add_argument("--noise-dir")
    parser.add_argument("--strong-labels")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--only", nargs="+", default=list(CHANGES), choices=CHANGES)
    options = parser.parse_args()
    whole = kitlib.read_competition(options.data)
    scored = whole.soundscapes["site"].isin(options.sites)
    training, test, runs = at_sites(whole, ~scored), at_sites(whole, scored), {}
    for seed in options.seeds:
        for name in dict.fromkeys(["base", *options.only]):
            labels = options.work / f"labels-{seed}"
            if name == "student" and not labels.exists():
                pseudo_label(training, [runs["base", seed]], [f"base-{seed}"]).save(labels)
            recipe = kitlib.get_recipe("cpu", steps=options.steps, **CHANGES[name])
            inputs = {"noise_dir": options.noise_dir, "pseudo_labels": labels, "strong_labels": options.strong_labels}
            runs[name, seed] = kitlib.train(training, recipe, options.work / f"runs/{name}-{seed}", seed=seed, **inputs)

    rows = {}
    for (name, seed), run in runs.items():
        oof = predict_oof(test, [run, runs["base", seed]], options.work, by_member=False)
        auc, change = fit(oof.judged_by("macro_auc"), oof.members[:1], PostProcessing())[1], bootstrap(oof)
        rows[name, seed] = {"macro AUC": auc, "against base": change.difference, "low": change.low, "high": change.high}
        if whole.edition.wants_decisions:
            rows[name, seed][oof.metric] = score_by_halves(
                oof, cross_fit(oof, lambda part: fit(part, part.members[:1], PostProcessing())[0])
            )
    print(pd.DataFrame.from_dict(rows, orient="index").sort_index().round(3).to_string())
    for seed in options.seeds:
        oof = predict_oof(test, [run for key, run in runs.items() if key[1] == seed], options.work)
        for metric in dict.fromkeys([oof.metric, "row_f1"]):
            print(f"\nSeed {seed}, {oof}\n{step_table(oof.judged_by(metric)).round(3).to_string()}")


if __name__ == "__main__":
    main()
