"""From the notebooks to a scored submission, on a test set that nothing is trained or tuned on.

    python tests/benchmarks/accuracy.py DATA TRUTH WORK [--train YAML ...] [--outside FILE] [--blend NAME ...]

TRUTH has the columns `row_id` and `birds`, for the test folder of DATA. Each `--train` holds parameters of 03_train,
with a `name`, and is scored alone. Finished runs are skipped.
"""

import argparse
import contextlib
import io
import time
from pathlib import Path

import pandas as pd
import papermill
import yaml

import kitlib
from kitlib.competition.labels import label_matrix
from kitlib.competition.metrics import cmap, macro_auc


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "truth", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--outside", type=Path, help="a YAML file with `outside`, as for 04_pseudo_label")
    parser.add_argument("--train", action="append", default=[], type=yaml.safe_load)
    parser.add_argument("--quickstart", type=float, metavar="MINUTES")
    parser.add_argument("--blend", action="append", nargs="+", default=[], help="runs to score with equal weights")
    options = parser.parse_args()
    competition, work = kitlib.read_competition(options.data), options.work.absolute()
    labels = pd.read_csv(options.truth, index_col="row_id")["birds"].fillna("").str.split()
    truth = label_matrix(labels, competition.classes)
    work.mkdir(parents=True, exist_ok=True)

    def execute(notebook, **parameters):
        parameters |= {"data_dir": str(competition.folder), "work_dir": str(work)}
        source = kitlib.workspace.templates() / "notebooks" / notebook
        papermill.execute_notebook(source, work / notebook, parameters, progress_bar=False, log_output=False)

    def report(title):
        began = time.monotonic()
        with contextlib.redirect_stdout(io.StringIO()):
            table = kitlib.write_submission(work / "bundle", competition.folder, work / "submission.csv")
        seconds, scores = time.monotonic() - began, table.set_index("row_id").loc[labels.index, competition.classes]
        shown = kitlib.predict(work / "bundle", competition.folder / competition.edition.test_dir)
        shown.index = [f"{Path(file).stem}_{start + 5:g}" for file, start in zip(shown["file"], shown["start"])]
        found = shown.reindex(index=labels.index, columns=competition.classes).to_numpy() >= 0.5
        print(
            f"{title}: AUC {macro_auc(truth, scores.to_numpy()):.3f}, cmAP {cmap(truth, scores.to_numpy()):.3f} "
            f"on {len(truth)} rows in {seconds:.1f} s; "
            f"at 0.5, precision {(found & truth).sum() / max(1, found.sum()):.2f}, recall {found[truth].mean():.2f}. "
            f"{kitlib.Bundle.open(work / 'bundle').blend}",
            flush=True,
        )

    if options.quickstart:
        execute("00_quickstart.ipynb", max_minutes=options.quickstart)
        report("quickstart")
    if options.outside:
        execute("04_pseudo_label.ipynb", most_files=0, **yaml.safe_load(options.outside.read_text()))
    for parameters in options.train:
        execute("03_train.ipynb", **parameters)
    for names in [[parameters["name"]] for parameters in options.train] + options.blend:
        runs = kitlib.find_runs(work)
        oof = kitlib.predict_oof(competition, runs, work, members=names)
        kitlib.pack(kitlib.search(oof, weights=dict.fromkeys(names, 1)), runs, work / "bundle")
        report(" + ".join(names))
        if oof.is_focal and oof.members:
            clean = kitlib.predict_oof(competition, runs, work, members=names, mixed=False)
            print(f"  {kitlib.search(clean, weights=dict.fromkeys(names, 1))}", flush=True)


if __name__ == "__main__":
    main()
