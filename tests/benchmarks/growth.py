"""How time and memory grow with audio length, test files, table rows and members, and what stored scores save.

All data is synthetic.
"""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from timing import medians, synthetic_audio

import kitlib
from kitlib.competition.demo import make_demo
from kitlib.competition.folds import recording_folds
from kitlib.ensemble.oof import predict_oof
from kitlib.ensemble.search import search
from kitlib.inference.bundle import pack

sys.path.append(str(Path(__file__).parents[1]))
from simulated import simulated  # noqa: E402

# Linux's own peak figure: `getrusage` would count this process's memory too, from before the exec.
MEASURE = """
import pathlib, re, time, kitlib.field.predict, kitlib.submit.offline as submit
peaks, close = [], submit.Workers.close
def peak(pid="self"):
    return int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path(f"/proc/{{pid}}/status").read_text())[1]) // 1024
def measured_close(workers):
    peaks.extend(peak(worker.process.pid) for worker in workers._workers)
    close(workers)
submit.Workers.close, began = measured_close, time.perf_counter()
{}
print(f"{{time.perf_counter() - began:.2f}} s, peak {{peak()}} MiB", *(f"+ {{size}}" for size in peaks))
"""


def in_a_new_process(statement):
    return subprocess.check_output([sys.executable, "-c", MEASURE.format(statement)], text=True).splitlines()[-1]


def demo_bundle(scratch):
    demo = kitlib.read_competition(make_demo(scratch / "demo"))
    runs = [kitlib.train(demo, kitlib.get_recipe("demo", steps=60), scratch / "run")]
    pack(search(predict_oof(demo, runs, scratch)), runs, scratch / "bundle")
    return demo, str(scratch / "bundle")


def stored_scores(scratch, demo, bundle, count=2000):
    """The whole command, with its start and its exports, on links to Ogg files of 8 s."""
    (card := scratch / "card").mkdir()
    for number, path in zip(range(count), itertools.cycle(demo.recordings["path"])):
        (card / f"S4A{number:05}_20240501_053000.ogg").symlink_to(path)
    command = [sys.executable, "-c", "from kitlib.cli import main; main()", "predict", bundle, card]
    seconds = []
    for _ in range(2):
        before = sum(os.times()[:4])
        subprocess.run([*command, "--output", scratch / "detections"], check=True, capture_output=True)
        seconds.append(sum(os.times()[:4]) - before)
    first, second = seconds
    print(f"kitlib predict on {count} files: {first:.1f} CPU s, and {second:.1f} again, ratio {second / first:.2f}")


def audio_and_files(scratch, demo, bundle):
    for minutes in (10, 600):
        path = str(synthetic_audio(scratch / "long.wav", minutes))
        print(f"One file of {minutes} min:", in_a_new_process(f"kitlib.predict({bundle!r}, {path!r})"), flush=True)
    for count in (60, 600):
        test = scratch / str(count) / "test_soundscapes"
        test.mkdir(parents=True)
        shutil.copy(demo.folder / "sample_submission.csv", test.parent)
        for number in range(count):
            (test / f"{number}.ogg").symlink_to(demo.soundscapes["path"][0])
        statement = f"submit.write_submission({bundle!r}, {str(test.parent)!r}, {str(scratch / 'out.csv')!r})"
        print(f"{count} test files (main + workers):", in_a_new_process(statement), flush=True)


def tables(scratch):
    rng = np.random.default_rng(0)
    contestants = {}
    for rows in (63_000, 630_000):
        (folder := scratch / f"rows{rows}").mkdir()
        labels, authors = rng.integers(397, size=rows), rng.zipf(1.2, rows) % (rows // 30)
        table = pd.DataFrame(
            {"primary_label": labels, "author": authors, "filename": [f"XC{n}.ogg" for n in range(rows)]}
        )
        table["secondary_labels"] = [f"['{a}', '{b}']" for a, b in rng.integers(397, size=(rows, 2))]
        table[["latitude", "longitude", "rating"]] = rng.random((rows, 3)).round(4)
        table.to_csv(folder / "train_metadata.csv", index=False)
        contestants[rows] = lambda folder=folder: recording_folds(kitlib.read_competition(folder).recordings, 10)
    small, large = medians(contestants, 1).values()
    print(
        f"Tables and folds: {small:.1f} s for 63,000 rows, {large:.1f} s for 630,000, ratio {large / small:.1f}",
        flush=True,
    )


def ensemble_search():
    oof = simulated([(str(number), 0.1 + number / 400, 0.3) for number in range(40)], files=834, n_classes=234)
    blends = []
    seconds = medians({"search": lambda: blends.append(search(oof))}, 1)["search"]
    print(f"Search over 40 members, 10,008 windows and 234 classes: {seconds:.0f} s, {len(blends[0].members)} chosen")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        packed = demo_bundle(Path(folder))
        stored_scores(Path(folder), *packed)
        audio_and_files(Path(folder), *packed)
        tables(Path(folder))
    ensemble_search()
