"""The trained presence model: its iterates, and the features that they expect."""

import json
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xgboost
from scipy.special import expit

from kitlib.base.errors import KitError, check_choice, listing_causes
from kitlib.files.audio import find_audio
from kitlib.files.storage import (
    StrPath,
    as_paths,
    atomic_folder,
    file_digest,
    read_document,
    recover,
    relative_name,
    write_manifest,
)
from kitlib.files.tables import write_table
from kitlib.inference.network import Network, NetworkSpec
from kitlib.presence.clips import Extractor, Features
from kitlib.presence.embeddings import EmbeddingFeatures
from kitlib.presence.features import ClipFeatures

WHOLE_FILE_S = 15
_NETWORK = "embeddings.onnx"


class Classifier(NamedTuple):
    """XGBoost's trees, or a logistic regression's weights, the last of which is its bias."""

    parameters: xgboost.Booster | list[float]
    trained_on: tuple[str, ...]  # the names of sets and competitions

    @classmethod
    def of(cls, fitted: Any, trained_on: tuple[str, ...]) -> "Classifier":
        if isinstance(fitted, xgboost.XGBModel):
            return cls(fitted.get_booster(), trained_on)
        return cls(np.append(fitted.coef_, fitted.intercept_).tolist(), trained_on)

    def to_bytes(self) -> bytes | bytearray:
        if isinstance(self.parameters, list):
            return json.dumps(self.parameters).encode()
        return self.parameters.save_raw("json")

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """(clips, features) to (clips,) probabilities."""
        if isinstance(self.parameters, list):
            return expit(x @ self.parameters[:-1] + self.parameters[-1])
        return self.parameters.inplace_predict(x).astype(float).ravel()


@dataclass(frozen=True)
class PresenceModel:
    """Says how likely it is that a bird, of any species, can be heard. Of its `iterates`, `keep` predicts."""

    iterates: dict[str, Classifier]
    keep: str
    features: Features

    def __post_init__(self) -> None:
        check_choice("iterate", self.keep, self.iterates)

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
        return self.iterates[self.keep](clips[self.features.columns].to_numpy())

    def save(self, folder: StrPath, tables: Mapping[str, pd.DataFrame] | None = None) -> None:
        """Replace `folder` with all iterates, and with each of `tables` as `<name>.csv`."""
        with atomic_folder(folder, "presence") as scratch:
            entries = {}
            for name, classifier in self.iterates.items():
                path = scratch / _file_name(name, self.keep)
                path.write_bytes(classifier.to_bytes())
                entries[name] = {"trained_on": classifier.trained_on, "sha256": file_digest(path)}
            for name, table in (tables or {}).items():
                write_table(table, scratch / f"{name}.csv")
            if isinstance(self.features, EmbeddingFeatures):  # so that the model outlives the run
                shutil.copyfile(self.features.network.path, scratch / _NETWORK)
            kept = entries.pop(self.keep)
            about = {"features": self.features.columns, "keep": self.keep, **kept, "others": entries}
            write_manifest(scratch, "presence", self.features.to_json() | about)

    @classmethod
    def load(cls, folder: StrPath, keep: str = "") -> "PresenceModel":
        """Open a folder that `save` wrote. Nothing in it is executed. `keep` names another iterate to predict with."""
        folder = Path(folder).expanduser()
        recover(folder)
        about = read_document(folder / "presence.json")
        kept = about.get("keep", "saved")
        iterates = {}
        try:
            for name, entry in {kept: about, **about.get("others", {})}.items():
                path = folder / _file_name(name, kept)
                if file_digest(path) != entry["sha256"]:
                    raise KitError(f"{path.name} is not the file that was saved")
                content = bytearray(path.read_bytes())
                parameters = json.loads(content) if "network" in about else xgboost.Booster(model_file=content)
                iterates[name] = Classifier(parameters, tuple(entry["trained_on"]))
            features = _read_features(folder, about)
        except (OSError, KeyError, TypeError, ValueError) as error:
            raise KitError(f"The presence model in {folder} is damaged: {error}") from error
        return cls(iterates, keep or kept, features)


def _read_features(folder: Path, about: dict[str, Any]) -> Features:
    if "network" in about:
        return EmbeddingFeatures(Network(folder / _NETWORK, NetworkSpec.from_json(about["network"])))
    return ClipFeatures(about["rate"], tuple(about["percentiles"]))


def _file_name(iterate: str, kept: str) -> str:
    return "model.json" if iterate == kept else relative_name(f"model-{iterate}.json", "presence.json")
