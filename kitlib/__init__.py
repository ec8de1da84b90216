"""A Kaggle-notebook-first kit for BirdCLEF.

Names are imported on first use, so that the offline run loads neither torch nor timm.
"""

import importlib
import os
from typing import Any

# Both libraries report usage by default, and read these switches when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__version__ = "0.1.0"

_HOMES = {
    "KitError": "errors",
    "read_competition": "competition.reader",
    "get_recipe": "training.recipe",
    "build_model": "training.build",
    "train": "training.train",
    "predict": "inference.predict",
    "export_detections": "inference.detections",
    "PresenceModel": "presence.model",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kitlib' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kitlib.{_HOMES[name]}"), name)
