"""Every notebook and the main functions at the size of a real edition, and the field's functions on one small file.

python tests/benchmarks/full_size.py TABLES WORK

TABLES has the CSV files of BirdCLEF+ 2026, but train.csv is made up. All audio files are links to two synthetic ones.
"""

import contextlib
import io
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import papermill
from timing import synthetic_audio

import kitlib
from kitlib.files import audio

RECORDINGS, SOUNDSCAPES, RECORDING_S = 35_549, 10_658, 35  # the real counts, and the real mean length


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
    links |= {f"test_soundscapes/BC2026_Test_{n:04}_S05_20250227_010002.ogg": minute for n in range(60)}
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
    with timed(f"{name} {parameters or ''}"):
        parameters |= {"data_dir": str(data)} | ({} if name == "inference" else {"work_dir": str(work)})
        papermill.execute_notebook(source, work / source.name, parameters, cwd=work, progress_bar=False)


if __name__ == "__main__":
    data, work = (Path(sys.argv[2], name).absolute() for name in ("birdclef-2026", "work"))
    work.mkdir(parents=True, exist_ok=True)
    if not data.exists():
        link_competition(Path(sys.argv[1]), data)
    with timed("read_competition"):
        kitlib.read_competition(data)
    notebook("01_eda")
    for seed in (0, 1):
        notebook("03_train", name=f"cpu{seed}", seed=seed, overrides={"steps": 20})
    notebook("04_pseudo_label", teachers=["cpu0"], most_files=200)
    notebook("05_ensemble")
    notebook("06_review")
    notebook("07_package")
    notebook("inference", bundle_dir=str(work / "bundle"))
    notebook("02_presence")
    notebook("08_sweep", variations={"swept": {"seed": 2}}, overrides={"steps": 20})
    notebook("09_noisy_student", teachers=["cpu0"], rounds=1, most_files=200, overrides={"steps": 20})
    notebook("10_check")
    with timed("out_of_fold"):
        kitlib.out_of_fold(data, work)
    small = synthetic_audio(work / "small.ogg", 5 / 60)
    for function, model in [(kitlib.predict, work / "bundle"), (kitlib.embed, work / "runs/cpu0")]:
        with timed(f"{function.__name__} on {audio.duration(small):g} s"):
            function(model, small)
    notebook("00_quickstart", max_minutes=3)
