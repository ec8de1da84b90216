"""A Kaggle-notebook-first kit for BirdCLEF. docs/api.md describes the public names, which __init__.pyi lists.

They are imported on first use, so that the offline run loads neither torch nor timm.
"""

import os

import lazy_loader

# Both libraries report usage by default, and read these switches when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
