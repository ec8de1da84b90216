"""How additions.tar.xz was made: a second work folder for the data of format-1.tar.xz. It runs against 3dea933 only.

cd CHECKOUT_OF_3dea933 && PYTHONPATH=.:tests python write_additions.py OUTPUT.tar.xz
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import imitations
import numpy as np
from torch.nn import functional as F

import kitlib


def own_loss(logits, targets):
    return F.binary_cross_entropy_with_logits(logits, 0.9 * targets, reduction="none").mean(1)


def postprocess(table):
    classes = table.columns[4:]
    table[classes] *= table.groupby("file")[classes].transform("mean") ** 0.25
    return table


def write_work(competition, work, scratch):
    recipe = kitlib.get_recipe("demo", steps=30, batch_size=4, bands=33, validate_every=15)
    brief = recipe.replace(steps=4)
    entry = imitations.birdnet(scratch / "outside") | {"labels": None, "class_map": {"whithr": 1, "falwar": 4}}
    outside = kitlib.import_onnx(**entry, competition=competition, folder=work / "runs/outside")
    first = kitlib.train(competition, recipe, work / "runs/first")
    probe = kitlib.train(
        competition, kitlib.get_recipe("probe", steps=12, n_folds=3), work / "runs/probe", teacher="outside"
    )
    student = kitlib.train(competition, brief, work / "runs/student", teacher="first")
    kitlib.train(competition, brief, work / "runs/own", loss=own_loss)
    kitlib.pseudo_label(competition, [first], ["first"], work_dir=work).save(work / "pseudo_labels")
    second_round = kitlib.pseudo_label(competition, [student], ["student"], work_dir=work).save(work / "pseudo_labels")
    taught = brief.replace(pseudo_share=0.25)
    kitlib.train(competition, taught, work / "runs/stopped", pseudo_labels=second_round, max_minutes=0.001)
    runs, weights = [first, outside, probe], {"first": 2, "outside": 1, "probe": 1}
    oof = kitlib.predict_oof(competition, runs, work, members=list(weights))
    blend = kitlib.search(oof, rule={"prior": 0.5}, weights=weights, postprocess=postprocess)
    blend.save(work / "blend.json")
    kitlib.pack(blend, runs, work / "bundle")
    kitlib.log_experiments(work, runs)


def main(scratch):
    with tarfile.open("tests/stored/format-1.tar.xz") as archive:
        archive.extractall(scratch, filter="data")
    data, root = scratch / "data", scratch / "additions"
    competition, work = kitlib.read_competition(data), root / "work"
    write_work(competition, work, scratch)
    # A name with a site and an hour, so that the priors act.
    test = (data / "test_soundscapes/test.ogg").rename(
        data / "test_soundscapes/BC2026_Test_0001_S02_20260201_050000.ogg"
    )
    models = {name: work / "runs" / name for name in ("first", "outside", "probe", "student", "own", "stopped")}
    expected = {
        name: kitlib.predict(folder, test).iloc[:, 3:].to_numpy()
        for name, folder in (models | {"bundle": work / "bundle"}).items()
    }
    submission = kitlib.write_submission(work / "bundle", data, scratch / "s.csv", postprocess=postprocess)
    expected["submission"] = submission.iloc[:, 1:].to_numpy()
    expected["embeddings"] = kitlib.embed(models["outside"], test).iloc[:, 3:].to_numpy()
    for name in ("pseudo_labels", "pseudo_labels-2"):
        expected[name] = np.load(work / name / "labels.npz")["targets-0"]
    (root / "expected.json").write_text(json.dumps({name: values.tolist() for name, values in expected.items()}))
    shutil.rmtree(work / "cache")
    for unused in [*work.rglob(".*.lock"), *(models[name] / "probe.npz" for name in ("student", "own", "stopped"))]:
        unused.unlink()
    with tarfile.open(sys.argv[1], "w:xz", preset=9) as archive:
        archive.add(root, "additions", filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
