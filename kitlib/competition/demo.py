"""A small synthetic competition in the 2026 layout: made-up calls in made-up noise."""

from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from scipy import signal

from kitlib.files.audio import RATE
from kitlib.files.storage import StrPath, atomic_folder, write_manifest

# code: name, taxon, pitch (Hz), glide (octaves per note), note length (s), notes per call
SPECIES = {
    "0123": ("Synthetic Frog", "Amphibia", 700, 0.0, 0.04, 12),
    "47158son01": ("Synthetic Cricket", "Insecta", 7500, 0.0, 0.02, 25),
    "falwar": ("Synthetic Falling Warbler", "Aves", 4800, -0.7, 0.22, 3),
    "lowowl": ("Synthetic Owl", "Aves", 420, -0.1, 0.45, 2),
    "risfin": ("Synthetic Rising Finch", "Aves", 2600, 0.8, 0.18, 4),
    "triwre": ("Synthetic Trilling Wren", "Aves", 3900, 0.3, 0.05, 12),
    "whithr": ("Synthetic Whistling Thrush", "Aves", 1800, 0.05, 0.6, 1),
    "yelmon": ("Synthetic Monkey", "Mammalia", 1000, 0.6, 0.25, 3),
}
RECORDISTS, RECORDING_S, SITES, SOUNDSCAPE_S = 10, 8, 3, 60


def call(species: str, rng: np.random.Generator) -> np.ndarray:
    """One call of about a second, with peak near 1."""
    _, _, pitch, glide, note_s, notes = SPECIES[species]
    position = np.linspace(0, 1, int(note_s * rng.uniform(0.85, 1.15) * RATE))
    phase = 2 * np.pi * np.cumsum(pitch * rng.uniform(0.92, 1.08) * 2 ** (glide * position)) / RATE
    note = (np.sin(phase) + 0.3 * np.sin(2 * phase)) * np.sin(np.pi * position) / 1.3
    return np.tile(np.r_[note, np.zeros(len(note) // 2)], notes)


def _scene(length_s: int, calls: list[tuple[str, float, float]], colour: float, rng: np.random.Generator) -> np.ndarray:
    """Coloured noise with (species, start in seconds, peak) calls in it."""
    samples = signal.lfilter([1], [1, -colour], rng.normal(size=length_s * RATE))
    samples *= 0.02 / samples.std()
    for species, start_s, peak in calls:
        start = int(start_s * RATE)
        sound = call(species, rng)[: len(samples) - start]
        samples[start : start + len(sound)] += peak * sound
    return samples


def _clock(seconds: int) -> str:
    return f"00:{seconds // 60:02}:{seconds % 60:02}"


def _write(path: Path, samples: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # libsndfile's Vorbis encoder overflows the stack on long writes.
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        for second in np.split(samples, len(samples) // RATE):
            file.write(second)


def make_demo(folder: StrPath) -> Path:
    """Write the demo into `folder`, unless it is there already. The same every time."""
    folder, rng, classes = Path(folder), np.random.default_rng(0), list(SPECIES)
    if (folder / "demo.json").exists():
        return folder
    with atomic_folder(folder, "demo") as scratch:
        recordings, labels = [], []
        for number, (species, recordist) in enumerate((s, r) for s in classes for r in range(RECORDISTS)):
            calls = [(species, start + rng.uniform(0, 1), rng.uniform(0.05, 0.5)) for start in (0.2, 2.8, 5.4)]
            others = [name for name in classes if name != species and rng.random() < 0.03]
            calls += [(name, rng.uniform(0, 6), 0.04) for name in others]
            filename = f"{species}/SYN{number:03}.ogg"
            _write(scratch / "train_audio" / filename, _scene(RECORDING_S, calls, rng.uniform(0, 0.95), rng))
            place = rng.normal([-18, -57], 2).round(3)
            recordings.append((species, str(others), *place, f"generator {recordist}", rng.integers(1, 6), filename))
        for number in range(4 * SITES):
            site = number % SITES
            name = f"BC2026_Train_{number:04}_S{site + 1:02}_202601{number + 1:02}_{5 + number // SITES:02}0000.ogg"
            calls = []
            for start in range(0, SOUNDSCAPE_S, 5):
                present = list(rng.choice(classes, rng.choice([0, 1, 1, 2]), replace=False))
                calls += [(species, start + rng.uniform(0.3, 3.2), rng.uniform(0.015, 0.12)) for species in present]
                if number < 3 * SITES:
                    labels.append((name, _clock(start), _clock(start + 5), ";".join(present)))
            _write(scratch / "train_soundscapes" / name, _scene(SOUNDSCAPE_S, calls, 0.3 + 0.3 * site, rng))
        tables = {
            "train": (
                recordings,
                ["primary_label", "secondary_labels", "latitude", "longitude", "author", "rating", "filename"],
            ),
            "train_soundscapes_labels": (labels, ["filename", "start", "end", "primary_label"]),
            "taxonomy": (
                [(code, *SPECIES[code][:2]) for code in classes],
                ["primary_label", "common_name", "class_name"],
            ),
            "sample_submission": (
                [
                    (f"BC2026_Test_0001_S01_20260201_050000_{end}", *[1 / len(classes)] * len(classes))
                    for end in (5, 10, 15)
                ],
                ["row_id", *classes],
            ),
        }
        for name, (rows, columns) in tables.items():
            pd.DataFrame(rows, columns=columns).to_csv(scratch / f"{name}.csv", index=False)
        (scratch / "test_soundscapes").mkdir()
        (scratch / "test_soundscapes" / "readme.txt").write_text("Synthetic demo. Empty, as in Kaggle's visible run.\n")
        write_manifest(scratch, "demo", {"about": "Synthetic audio generated by kitlib. No real animal was recorded."})
    return folder
