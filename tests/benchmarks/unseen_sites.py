"""Link a copy of a competition in the 2026 layout, with the labelled soundscapes of some sites as its test set.

    python tests/benchmarks/unseen_sites.py DATA NEW_FOLDER SITE ... [--calls-only] [--known-backgrounds]

Nothing else of those sites is left. With --calls-only, no label row says "no call", as in the real tables.
With --known-backgrounds, every other of their labelled files trains instead, with only its no-call rows.
NEW_FOLDER/data and NEW_FOLDER/truth.csv are for accuracy.py.
"""

import shutil
import sys
from pathlib import Path

import pandas as pd

import kitlib

data, folder, *sites = sys.argv[1:]
competition, target = kitlib.read_competition(data), Path(folder, "data")
edition, soundscapes, windows = competition.edition, competition.soundscapes, competition.windows
for name in (edition.soundscape_dir, edition.test_dir):
    (target / name).mkdir(parents=True)
(target / edition.audio_dir).symlink_to(competition.folder / edition.audio_dir)
for table in competition.folder.glob("*.csv"):
    shutil.copyfile(table, target / table.name)
hidden = soundscapes["site"].isin(sites)
stays = hidden & soundscapes["labelled"] & ("--known-backgrounds" in sites)
stays &= stays.groupby(soundscapes["site"]).cumsum() % 2 == 0
tests = hidden & soundscapes["labelled"] & ~stays
for name, rows in {edition.soundscape_dir: ~hidden | stays, edition.test_dir: tests}.items():
    for file, path in soundscapes[rows][["file", "path"]].to_numpy():
        (target / name / file).symlink_to(path)
labels = pd.read_csv(target / edition.labels_table, dtype=str)
labels = labels.dropna(subset="primary_label") if "--calls-only" in sites else labels
is_background = labels["filename"].isin(soundscapes["file"][stays]) & labels["primary_label"].isna()
labels[~labels["filename"].isin(soundscapes["file"][hidden]) | is_background].to_csv(
    target / edition.labels_table, index=False
)
tested = windows[windows["file"].isin(soundscapes["file"][tests])]
ids = [f"{Path(file).stem}_{end:g}" for file, end in zip(tested["file"], tested["end"])]
pd.DataFrame({"row_id": ids, "birds": tested["labels"].str.join(" ")}).to_csv(Path(folder, "truth.csv"), index=False)
