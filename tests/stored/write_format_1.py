"""How format-1.tar.xz was made. It runs against commit 5bfd5d7 only, and never needs to run again.

cd CHECKOUT_OF_5bfd5d7 && PYTHONPATH=. python write_format_1.py OUTPUT.tar.xz
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile

import kitlib
from kitlib.competition.demo import make_demo
from kitlib.ensemble.heldout import hold_out
from kitlib.ensemble.pseudo import pseudo_label
from kitlib.ensemble.search import search
from kitlib.inference.bundle import pack
from kitlib.inference.submit import write_submission
from kitlib.presence.settings import Settings
from kitlib.presence.sources import make_synthetic_sets, read_labelled
from kitlib.presence.study import Study, gather_clips


def small_demo(scratch, data):
    """Three classes of the synthetic demo, cut short. The audio is stored too, since a run's identity covers it."""
    demo = kitlib.read_competition(make_demo(scratch / "demo"))
    classes, soundscapes = ["0123", "falwar", "whithr"], demo.soundscapes.iloc[[0, 1, 2, 9, 10]]
    recordings = demo.recordings[demo.recordings["primary_label"].isin(classes)].groupby("primary_label").head(3)
    for paths, seconds in [(recordings["path"], 3), (soundscapes["path"], 15)]:
        for path in map(Path, paths):
            target = data / path.relative_to(demo.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(target, soundfile.read(path, seconds * 32_000)[0], 32_000, compression_level=1)
    recordings[["primary_label", "author", "filename"]].to_csv(data / "train.csv", index=False)
    windows = demo.windows[demo.windows["file"].isin(soundscapes["file"]) & (demo.windows["end"] <= 15)]
    labels = [";".join(name for name in row if name in classes) for row in windows["labels"]]
    windows = windows.rename(columns={"file": "filename"}).drop(columns="labels").assign(primary_label=labels)
    windows.to_csv(data / "train_soundscapes_labels.csv", index=False)
    pd.read_csv(demo.folder / "sample_submission.csv")[["row_id", *classes]].to_csv(
        data / "sample_submission.csv", index=False
    )
    (data / "test_soundscapes").mkdir()
    shutil.copy(data / "train_soundscapes" / soundscapes["file"].iloc[-1], data / "test_soundscapes" / "test.ogg")
    return kitlib.read_competition(data)


def main(scratch):
    root = scratch / "format-1"
    competition, work = small_demo(scratch, root / "data"), root / "work"
    recipe, test = kitlib.get_recipe("demo", batch_size=4, validate_every=3), root / "data/test_soundscapes"
    finished = kitlib.train(competition, recipe.replace(steps=40, loss="softmax"), work / "runs/finished")
    pseudo_label(competition, [finished], ["finished"]).save(work / "pseudo_labels")
    student, taught = recipe.replace(steps=4, pseudo_share=0.25), {"pseudo_labels": work / "pseudo_labels"}
    stopped = kitlib.train(competition, student, work / "runs/stopped", max_minutes=0.001, **taught)
    blend = search(hold_out(competition, [finished, stopped], work), method="removal", rule={"smoothing": 0.2})
    blend.save(work / "blend.json")
    pack(blend, [finished, stopped], work / "bundle")
    shutil.rmtree(work / "timelines")
    settings = Settings(trees=[5, 5, 5], copies=1)
    clips = gather_clips(read_labelled([make_synthetic_sets(scratch / "sets")]), [], settings)
    Study(clips, settings).model().save(work / "presence")

    expected = {
        "predict": kitlib.predict(work / "bundle", test)[competition.classes].to_numpy(),
        "submission": write_submission(work / "bundle", root / "data", scratch / "s.csv").iloc[:, 1:].to_numpy(),
        "presence": kitlib.PresenceModel.load(work / "presence").predict(competition.recordings["path"]),
        "pseudo_labels": np.load(work / "pseudo_labels/labels.npz")["targets"],
    }
    (root / "expected.json").write_text(json.dumps({name: values.tolist() for name, values in expected.items()}))
    with tarfile.open(sys.argv[1], "w:xz", preset=9) as archive:
        archive.add(root, ".", filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
