"""Arrays that took long to compute, in one SQLite file. Each is stored at once, so that killed work goes on."""

import contextlib
import sqlite3
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from kitlib.base.errors import KitError
from kitlib.files import mounts
from kitlib.files.storage import FORMAT, StrPath, file_digest, file_version, fingerprint

Arrays = dict[str, np.ndarray]


class Cache:
    """`work_dir/cache/<name>.sqlite`, for any number of threads and processes. Without a folder, nothing is kept.

    A `lasting` one is dear, and is `work_dir/<name>.sqlite`. On Kaggle it is an output, and attached ones count.
    """

    def __init__(self, work_dir: StrPath | None, name: str, lasting: bool = False) -> None:
        folder, file = Path(work_dir or "").expanduser(), f"{name}.sqlite"
        if not lasting or folder.absolute().is_relative_to(mounts.root() / "input"):
            folder = mounts.scratch(folder / "cache")
        self.path, self._lock, self._store = folder / file, threading.Lock(), None
        attached = [place / file for place in mounts.attached() if lasting and (place / file).exists()]
        self._attached = [
            sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True, check_same_thread=False) for path in attached
        ]
        if work_dir:
            folder.mkdir(parents=True, exist_ok=True)
            self._store = sqlite3.connect(self.path, timeout=600, isolation_level=None, check_same_thread=False)
        self._execute("PRAGMA synchronous = OFF")
        self._execute("CREATE TABLE IF NOT EXISTS arrays (key TEXT PRIMARY KEY, content BLOB)")

    def get(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        """What is stored under `key`, which is anything that JSON can hold, or else the result of `compute`."""
        return self.get_many([key], lambda _: [compute()])[0]

    def get_many(self, keys: Sequence[object], compute: Callable[[list[int]], Sequence[Arrays]]) -> list[Arrays]:
        """`get` for results that share their work. `compute` is given the positions of the missing keys."""
        digests = [fingerprint([FORMAT, key]) for key in keys]
        rows = [self._find(digest) for digest in digests]
        found = {index: safetensors.numpy.load(row[0]) for index, row in enumerate(rows) if row}
        missing = [index for index, row in enumerate(rows) if not row]
        for index, arrays in zip(missing, compute(missing) if missing else []):
            found[index] = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
            content = safetensors.numpy.save(found[index])
            self._execute("INSERT OR REPLACE INTO arrays VALUES (?, ?)", digests[index], content)
        return [found[index] for index in range(len(keys))]

    def content_key(self, path: StrPath) -> list[int]:
        """What a lasting cache knows a file by, wherever it is mounted. This cache spares reading the file again."""
        stored = self.get(file_version(path), lambda: {"digest": np.frombuffer(bytes.fromhex(file_digest(path)), "u1")})
        return stored["digest"].tolist()

    def _find(self, digest: str) -> Any:
        query = "SELECT content FROM arrays WHERE key = ?"
        row = self._execute(query, digest)
        for store in self._attached:
            with contextlib.suppress(KitError):  # a damaged input cannot be deleted, so it counts as empty
                row = row or self._execute(query, digest, store=store)
        return row

    def _execute(self, statement: str, *values: object, store: sqlite3.Connection | None = None) -> Any:
        try:
            with self._lock:
                return (store := store or self._store) and store.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            raise KitError(f"The cache {self.path} cannot be used: {error}. It is safe to delete.") from error
