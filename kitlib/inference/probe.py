"""Checking an export against the PyTorch model that it came from."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from kitlib.errors import KitError
from kitlib.inference.network import Network

TOLERANCE = 0.02  # in logits; float32 rounding stays near 1e-4


def check_export(network: Network, probe: Path) -> float:
    """The largest difference from the logits that PyTorch gave for the probe's audio. Raises if it matters."""
    try:
        with np.load(probe) as stored:
            samples, expected = stored["samples"], stored["logits"]
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise KitError(f"{probe} is missing or damaged, so the export cannot be checked: {error}") from error
    logits = network(network.spec.features(samples)).logits
    difference = float(np.abs(logits - expected).max()) if logits.shape == expected.shape else np.inf
    if not difference <= TOLERANCE:
        raise KitError(f"{network.path} does not give PyTorch's logits: they differ by up to {difference:.3g}.")
    return difference
