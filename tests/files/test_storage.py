"""Writing files: side by side, and onto a full disk."""

import resource
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import soundfile

import kitlib
from kitlib import KitError
from kitlib.files.storage import atomic_file, atomic_folder, write_manifest

WRITERS = {
    "text": lambda path: path.write_text("x" * 20_000),
    "numpy": lambda path: np.savez(path, np.zeros(5000)),
    "safetensors": lambda path: safetensors.numpy.save_file({"a": np.zeros(5000)}, path),
}


@contextmanager
def room_for(size):
    """The system refuses to write more than `size` bytes into any file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_disk_names_the_file_and_keeps_the_old_one(tmp_path, writer):
    path = tmp_path / "a.npz"
    path.write_text("old")
    with pytest.raises(KitError, match=f"{path} could not be written"), room_for(1000), atomic_file(path) as scratch:
        WRITERS[writer](scratch)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_full_disk_names_the_file_of_a_folder(tmp_path):
    full = pytest.raises(KitError, match=f"{tmp_path}/run/a.npz could not be written")
    with full, room_for(1000), atomic_folder(tmp_path / "run", "run") as scratch:
        WRITERS["numpy"](scratch / "a.npz")
    assert not list(tmp_path.rglob("*.npz"))


def test_other_errors_are_not_blamed_on_the_disk(tmp_path):
    with pytest.raises(ZeroDivisionError), atomic_file(tmp_path / "a") as scratch:
        scratch.write_text(str(1 / 0))


def test_weights_get_the_usual_permissions(tmp_path):
    with atomic_file(tmp_path / "weights") as scratch:
        WRITERS["safetensors"](scratch)
    WRITERS["text"](tmp_path / "text")
    assert (tmp_path / "weights").stat().st_mode == (tmp_path / "text").stat().st_mode


def test_two_writers_of_one_file_both_finish(tmp_path):
    with atomic_file(tmp_path / "a") as slow:
        slow.write_text("slow")
        with atomic_file(tmp_path / "a") as quick:
            quick.write_text("quick")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["slow"]


def test_what_a_killed_writer_left_goes_with_its_folder(tmp_path):
    killed = atomic_file(tmp_path / "checkpoint")
    killed.__enter__().write_text("half")
    with atomic_folder(tmp_path, "run") as scratch:
        write_manifest(scratch, "run", {})
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_another_card_with_the_same_name_size_and_time_is_scored_anew(demo, trained, tmp_path, monkeypatch):
    card, found, statuses, stat = tmp_path / "20240501_053000.WAV", [], [], Path.stat
    monkeypatch.setattr(Path, "stat", lambda path, **how: statuses[0] if path == card else stat(path, **how))
    for source in demo.soundscapes["path"][:2]:
        soundfile.write(card, soundfile.read(source, 160_000)[0], 32_000, format="WAV")
        statuses.append(stat(card))  # the first stands for both: FAT keeps no time of change
        scores = kitlib.predict(trained / "runs/first", card, work_dir=tmp_path)
        found.append(scores.iloc[:, 3:].to_numpy())
    assert abs(found[0] - found[1]).max() > 0.1
