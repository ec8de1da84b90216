"""Every notebook, and the public functions that none of them calls, on a small competition or at a real one's size.

    python tests/benchmarks/full_size.py WORK [TABLES]

TABLES has the CSV files of BirdCLEF+ 2026, but train.csv is made up. All audio files are links to two synthetic ones,
so a cache that goes by content alone would flatter it. That takes an hour and a half on two cores.
Without TABLES, the competition is the demo, and the functions get one file of 5 s.
"""

import collections
import contextlib
import io
import itertools
import os
import re
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import papermill
import psutil
from timing import synthetic_audio

import kitlib
from kitlib import cli, presence
from kitlib.competition.demo import make_demo
from kitlib.experiments.examples import build_dataset
from kitlib.presence.sources import make_synthetic_sets
from kitlib.training.clips import ClipReader
from kitlib.training.loader import Loader

sys.path.append(str(Path(__file__).parents[1]))
from kaggle_standin import write_outside_model

RECORDINGS, SOUNDSCAPES, RECORDING_S = 35_549, 10_658, 35  # the real counts, and the real mean length
TEST_FILES, LABELLED_CLIPS = 600, 15_690  # a hidden test set; freefield1010 and warblrb10k


def link_competition(tables, data):
    data.mkdir()
    for table in tables.glob("*.csv"):
        shutil.copyfile(table, data / table.name)
    rng, classes = np.random.default_rng(0), pd.read_csv(data / "taxonomy.csv", dtype=str)["primary_label"]
    labels = rng.choice([name for name in classes if "47158son" not in name], RECORDINGS)
    train = pd.DataFrame({"primary_label": labels, "author": rng.zipf(1.2, RECORDINGS) % 4000, "rating": 4})
    train[["latitude", "longitude"]] = rng.normal([-15, -55], 8, (RECORDINGS, 2)).round(3)
    train["filename"] = [f"{label}/XC{number}.ogg" for number, label in enumerate(labels)]
    train.to_csv(data / "train.csv", index=False)
    minute = synthetic_audio(data.parent / "minute.ogg", 1)
    recording = synthetic_audio(data.parent / "recording.ogg", RECORDING_S / 60)
    labelled = list(pd.read_csv(data / "train_soundscapes_labels.csv")["filename"].unique())
    others = [f"BC2026_Train_{n + 1000}_S{n % 23 + 1:02}_20250101_{n % 24:02}0000.ogg" for n in range(SOUNDSCAPES)]
    links = {f"train_soundscapes/{name}": minute for name in (labelled + others)[:SOUNDSCAPES]}
    links |= {f"train_audio/{name}": recording for name in train["filename"]}
    links |= {f"test_soundscapes/BC2026_Test_{n:04}_S05_20250227_010002.ogg": minute for n in range(TEST_FILES)}
    for name, target in links.items():
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).symlink_to(target)


@contextlib.contextmanager
def timed(title):
    began, used = time.monotonic(), sum(os.times()[:4])
    with contextlib.redirect_stdout(io.StringIO()):
        yield
    print(f"{title}: {time.monotonic() - began:.1f} s, {sum(os.times()[:4]) - used:.1f} CPU s", flush=True)


def notebook(name, /, **parameters):
    source = next(kitlib.workspace.templates().glob(f"*/{name}.ipynb"))
    with timed(name):
        parameters |= {"data_dir": str(data)} | ({} if name == "inference" else {"work_dir": str(work)})
        done = papermill.execute_notebook(source, work / source.name, parameters, cwd=work, progress_bar=False)
    for cell in done.cells:
        if (seconds := cell.metadata.papermill.duration or 0) > 3:
            print(f"    {seconds:.1f} s:", *re.findall(r"(?:kitlib|plots|presence|study)\.(\w+)\(", cell.source))


def call(function, *arguments, **options):
    with timed(function.__name__):
        return function(*arguments, **options)


def notebooks():
    briefly = {"recipe": "cpu", "overrides": {"steps": 20}}
    notebook("01_eda")
    for seed in (0, 1):
        notebook("03_train", name=f"cpu{seed}", seed=seed, **briefly)
    notebook("04_pseudo_label", teachers=["cpu0"])
    notebook("05_ensemble", paper_table=True)
    notebook("06_review")
    notebook("07_package")
    notebook("inference", bundle_dir=str(work / "bundle"))
    notebook("08_sweep", variations={"swept": {"seed": 2}}, **briefly)
    notebook("09_noisy_student", teachers=["cpu0"], rounds=1, **briefly)
    notebook("10_check")
    notebook("02_presence", presence_dirs=[str(make_synthetic_sets(work.parent / "sets"))])


def functions(sound):
    competition = call(kitlib.read_competition, data)
    call(kitlib.out_of_fold, data, work)
    outside, columns = write_outside_model(work / "onnx", 234), dict(zip(competition.classes, range(234)))
    call(kitlib.import_onnx, outside, competition, work / "imported", rate=8000, window_s=0.1, class_map=columns)
    call(kitlib.build_model, "cpu", 234)
    call(kitlib.load_model, work / "runs/cpu0")
    call(kitlib.export_detections, call(kitlib.predict, work / "runs/cpu0", sound), work / "detections")
    call(kitlib.embed, work / "runs/cpu0", sound)
    call(kitlib.PresenceModel.load(work / "presence").predict, sound)
    call(cli.init, work / "project")
    with contextlib.chdir(work / "project"):
        call(kitlib.kaggle.stage, "notebooks/03_train.ipynb", {}, "user")
        call(kitlib.kaggle.stage_submission, work / "bundle", "user", Path("work").absolute())


def first_and_second_run():
    competition, recipe = kitlib.read_competition(data), kitlib.get_recipe("cpu", steps=150)
    for name in ("first", "second"):
        run = kitlib.train(competition, recipe, work / "fresh/runs" / name)
        print(f"A step of the {name} run: {run.info['train_seconds'] / recipe.steps:.2f} s", flush=True)


def readers_memory():
    """Of `gpu`'s four readers and their parent, once most backgrounds are made."""
    recipe, process = kitlib.get_recipe("gpu"), psutil.Process()
    loader = Loader(build_dataset(kitlib.read_competition(data), recipe, 0), recipe, 0, ClipReader([]))
    with contextlib.closing(loader.batches(0, 4)) as batches:
        collections.deque(itertools.islice(batches, 200 * recipe.echo), 0)
        held = sum(one.memory_full_info().pss for one in [process, *process.children()])
    print(f"Reading for gpu: {held / 1e9:.1f} GB", flush=True)


def presence_fits():
    """On random features: links are all alike, which makes trees too easy."""
    settings, rng = presence.Settings(), np.random.default_rng(0)
    rows = np.arange((LABELLED_CLIPS + settings.max_clips) * (1 + settings.copies))
    clip, copy = np.divmod(rows, 1 + settings.copies)
    clips = pd.DataFrame(rng.normal(size=(len(rows), 24)), columns=settings.features.columns)
    clips["label"], given = clips.iloc[:, :6].sum(axis=1) > rng.normal(0, 2, len(rows)), clip < LABELLED_CLIPS
    names = {"group": clip, "dataset": np.where(given, clip % 2, 2), "species": clip % 200}
    clips = clips.assign(given=given, copy=copy, duration=RECORDING_S).join(pd.DataFrame(names).astype(str))
    study = presence.Study(clips, settings)
    call(study.model)
    for iterate in ("first", "second"):
        call(study.grid, iterate)
    with timed("scores"):
        list(map(study.scores, ("first", "second", "third")))
        study.last_check()


if __name__ == "__main__":
    data, work = (Path(sys.argv[1], name).absolute() for name in ("birdclef-2026", "work"))
    work.mkdir(parents=True)
    if is_full := len(sys.argv) > 2:
        link_competition(Path(sys.argv[2]), data)
        readers_memory()
        first_and_second_run()
        presence_fits()
    else:
        data = make_demo(data.with_name("demo"))
    notebooks()
    functions(data / "train_soundscapes" if is_full else synthetic_audio(work / "small.ogg", 5 / 60))
    notebook("00_quickstart", recipe="cpu", max_minutes=3)
