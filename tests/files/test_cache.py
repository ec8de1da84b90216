"""Stores across Kaggle runs, and on a disk that takes no more."""

import resource
import sqlite3

import numpy as np
import pytest

from kitlib import KitError
from kitlib.files.cache import Cache


@pytest.fixture
def kaggle(tmp_path, monkeypatch):
    monkeypatch.setenv("KITLIB_KAGGLE_ROOT", str(tmp_path))
    (tmp_path / "working").mkdir()
    (tmp_path / "input").mkdir()
    return tmp_path


def computed(work, keys):
    """Those of `keys` that the store in `work` did not have."""
    store = Cache(work, "embeddings", lasting=True)
    missing = []
    for key in keys:
        arrays = store.get(key, lambda key=key: missing.append(key) or {"values": np.full(10_000, key)})
        assert set(arrays["values"]) == {key}
    return missing


def attach_only_the_output(kaggle):
    (kaggle / "working/embeddings.sqlite").replace(kaggle / "input/earlier/embeddings.sqlite")


def test_each_run_hands_on_all_that_the_runs_before_it_found(kaggle):
    (kaggle / "input/earlier").mkdir()
    for asked, new in [([1, 2], [1, 2]), ([2, 3], [3]), ([], []), ([1, 2, 3, 4], [4])]:
        assert computed(kaggle / "working", asked) == new
        attach_only_the_output(kaggle)
    assert computed(None, [4, 5]) == computed(None, [4, 5]) == [5]


def test_several_inputs_add_up_and_damaged_ones_count_as_empty(kaggle):
    for key in range(14):  # SQLite attaches at most ten at a time
        computed(kaggle / str(key), [key])
    for key in range(14):
        (kaggle / str(key)).rename(kaggle / f"input/{key}")
    whole = (kaggle / "input/0/embeddings.sqlite").read_bytes()
    for key, content in enumerate([b"", b"half of a database", whole[:20_000]]):
        (kaggle / f"input/{key}/embeddings.sqlite").write_bytes(content)
    assert computed(kaggle / "working", range(14)) == [0, 1, 2]


def test_a_full_disk_is_named_and_costs_nothing_that_was_stored(tmp_path):
    computed(tmp_path, [1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(KitError, match="embeddings.sqlite cannot be written.*full.*Keep the file") as caught:
            computed(tmp_path, [2])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "delete" not in str(caught.value).lower()
    assert computed(tmp_path, [1, 2]) == [2]


def test_a_read_only_store_is_read_and_is_not_called_damaged(tmp_path, monkeypatch):
    computed(tmp_path, [1])
    connect = sqlite3.connect  # root ignores a file's mode
    monkeypatch.setattr(sqlite3, "connect", lambda url, *more, **options: connect(f"{url}?mode=ro", *more, **options))
    assert computed(tmp_path, [1]) == []
    with pytest.raises(KitError, match="read-only.*Keep the file"):
        computed(tmp_path, [2])
