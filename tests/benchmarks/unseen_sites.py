"""Score the notebooks on sites that nothing was trained or tuned on.

    python tests/benchmarks/unseen_sites.py split DATA NEW_FOLDER SITE ...    then use NEW_FOLDER as data_dir
    python tests/benchmarks/unseen_sites.py score DATA submission.csv

`split` links a copy of a competition in the 2026 layout, in which the sites' labelled soundscapes are the test set,
and nothing else of those sites is left.
"""

import shutil
import sys
from pathlib import Path

import pandas as pd

import kitlib
from kitlib.competition.labels import label_matrix
from kitlib.competition.metrics import macro_auc

action, data, target, *sites = sys.argv[1:]
competition, target = kitlib.read_competition(data), Path(target)
edition, soundscapes, windows = competition.edition, competition.soundscapes, competition.windows
if action == "split":
    for name in (edition.soundscape_dir, edition.test_dir):
        (target / name).mkdir(parents=True)
    (target / edition.audio_dir).symlink_to(competition.folder / edition.audio_dir)
    for table in competition.folder.glob("*.csv"):
        shutil.copyfile(table, target / table.name)
    hidden = soundscapes["site"].isin(sites)
    for name, rows in {edition.soundscape_dir: ~hidden, edition.test_dir: hidden & soundscapes["labelled"]}.items():
        for file, path in soundscapes[rows][["file", "path"]].to_numpy():
            (target / name / file).symlink_to(path)
    labels = pd.read_csv(target / edition.labels_table, dtype=str)
    labels[~labels["filename"].isin(soundscapes["file"][hidden])].to_csv(target / edition.labels_table, index=False)
else:
    submitted = pd.read_csv(target, index_col="row_id")
    ids = [f"{Path(file).stem}_{end:g}" for file, end in zip(windows["file"], windows["end"])]
    truth = label_matrix(windows.set_axis(ids)["labels"][submitted.index], competition.classes)
    print(f"Macro AUC {macro_auc(truth, submitted[competition.classes].to_numpy()):.3f} on {len(truth)} windows")
