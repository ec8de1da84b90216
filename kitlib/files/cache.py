"""Arrays that took long to compute, in one SQLite file. Each is stored at once, so that killed work goes on."""

import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from kitlib.base.errors import KitError
from kitlib.files import mounts
from kitlib.files.storage import FORMAT, StrPath, file_digest, file_version, fingerprint

Arrays = dict[str, np.ndarray]
_DAMAGED = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")  # the last is a missing table or column


class Cache:
    """`work_dir/cache/<name>.sqlite`, for any number of threads and processes. Without a folder, nothing is kept.

    A `lasting` one is dear, and is `work_dir/<name>.sqlite`. On Kaggle it is an output. It takes in all that the
    attached ones hold, so that the next run needs only this one.
    """

    def __init__(self, work_dir: StrPath | None, name: str, lasting: bool = False) -> None:
        folder = Path(work_dir or "").expanduser()
        if not lasting or folder.absolute().is_relative_to(mounts.root() / "input"):
            folder = mounts.scratch(folder / "cache")
        self.path = folder / f"{name}.sqlite"
        self._lock = threading.Lock()
        self._store = None
        attached = [path for place in mounts.attached() if lasting and (path := place / self.path.name).exists()]
        if not work_dir and not attached:
            return
        with self._explaining():
            if work_dir:
                folder.mkdir(parents=True, exist_ok=True)
            address = self.path.absolute().as_uri() if work_dir else ""  # an empty one is a temporary file
            self._store = sqlite3.connect(address, 600, isolation_level=None, check_same_thread=False, uri=True)
            self._store.execute("PRAGMA synchronous = OFF")
            self._store.execute("CREATE TABLE IF NOT EXISTS arrays (key TEXT PRIMARY KEY, content BLOB)")
            for path in attached:
                _take_in(self._store, path)

    def get(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        """What is stored under `key`, which is anything that JSON can hold, or else the result of `compute`."""
        return self.get_many([key], lambda _: [compute()])[0]

    def get_many(self, keys: Sequence[object], compute: Callable[[list[int]], Sequence[Arrays]]) -> list[Arrays]:
        """`get` for results that share their work. `compute` is given the positions of the missing keys."""
        digests = [fingerprint([FORMAT, key]) for key in keys]
        rows = [self._execute("SELECT content FROM arrays WHERE key = ?", digest) for digest in digests]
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

    def _execute(self, statement: str, *values: object) -> Any:
        with self._lock, self._explaining():
            return self._store and self._store.execute(statement, values).fetchone()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            if _is_damage(error):
                raise KitError(f"{self.path} is damaged: {error}. Delete it, and its work is done again.") from error
            raise KitError(
                f"{self.path} cannot be written: {error}. Is the disk full or read-only? Keep the file: "
                "with room, or in a work folder that can be written, the same call goes on from what it holds."
            ) from error


def _is_damage(error: Exception) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith(_DAMAGED)


def _take_in(store: sqlite3.Connection, other: Path) -> None:
    """Copy the rows that `store` lacks. A damaged input cannot be deleted, so it counts as empty."""
    try:
        store.execute("ATTACH ? AS other", [f"{other.as_uri()}?immutable=1"])
        try:
            store.execute("INSERT INTO arrays SELECT * FROM other.arrays WHERE key NOT IN (SELECT key FROM arrays)")
        finally:
            store.execute("DETACH other")
    except sqlite3.Error as error:
        if not _is_damage(error):
            raise
