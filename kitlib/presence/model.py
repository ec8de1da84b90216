"""The trained presence model: XGBoost's trees, and the features that they expect."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost

from kitlib.base.errors import KitError, listing_causes
from kitlib.files.audio import find_audio
from kitlib.files.storage import StrPath, as_paths, atomic_folder, file_digest, read_document, recover, write_manifest
from kitlib.files.tables import write_table
from kitlib.presence.clips import Extractor
from kitlib.presence.features import ClipFeatures

WHOLE_FILE_S = 15


@dataclass(frozen=True)
class PresenceModel:
    """Says how likely it is that a bird, of any species, can be heard."""

    booster: xgboost.Booster
    features: ClipFeatures
    trained_on: tuple[str, ...] = ()

    def predict(self, paths: StrPath | Iterable[StrPath]) -> np.ndarray:
        """One probability per file, (files,), in the order given. A folder stands for its audio files, sorted.

        A file of up to 15 s is one clip. A longer one gets the highest probability of its 5 s clips.
        One that cannot be read gets NaN, and is printed with its cause.
        """
        files = [str(file) for path in as_paths(paths) for file in (find_audio(path) if path.is_dir() else [path])]
        failures: dict[str, str] = {}
        clips = Extractor(self.features, WHOLE_FILE_S)(files, failures=failures)
        if files and clips.empty:
            raise KitError(f"No file could be read: {listing_causes(failures)}")
        return pd.Series(self.predict_clips(clips)).groupby(clips["path"]).max().reindex(files).to_numpy(copy=True)

    def predict_clips(self, clips: pd.DataFrame) -> np.ndarray:
        """One probability per row of an `Extractor`'s table."""
        return self.booster.inplace_predict(clips[self.features.columns].to_numpy()).astype(float).ravel()

    def save(self, folder: StrPath, tables: Mapping[str, pd.DataFrame] | None = None) -> None:
        """Replace `folder` with the model, and with each of `tables` as `<name>.csv`."""
        with atomic_folder(folder, "presence") as scratch:
            (scratch / "model.json").write_bytes(self.booster.save_raw("json"))
            for name, table in (tables or {}).items():
                write_table(table, scratch / f"{name}.csv")
            about = {"features": self.features.columns, "trained_on": self.trained_on}
            digest = file_digest(scratch / "model.json")
            write_manifest(scratch, "presence", {**dataclasses.asdict(self.features), **about, "sha256": digest})

    @classmethod
    def load(cls, folder: StrPath) -> "PresenceModel":
        """Open a folder that `save` wrote. It holds only JSON and tables, and nothing in it is executed."""
        folder = Path(folder).expanduser()
        recover(folder)
        about = read_document(folder / "presence.json")
        try:
            if file_digest(folder / "model.json") != about["sha256"]:
                raise KitError("model.json is not the file that was saved")
            booster = xgboost.Booster(model_file=bytearray((folder / "model.json").read_bytes()))
            return cls(booster, ClipFeatures(about["rate"], tuple(about["percentiles"])), tuple(about["trained_on"]))
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise KitError(f"The presence model in {folder} is damaged: {error}") from error
