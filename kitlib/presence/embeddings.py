"""A run's embeddings, as the features of a clip."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.preprocessing import normalize

from kitlib.files import audio
from kitlib.inference.network import Network
from kitlib.teachers.embeddings import embed_samples


@dataclass(frozen=True)
class EmbeddingFeatures:
    """Stands in for `ClipFeatures`. The `network` is an `embedder`'s."""

    network: Network
    rate = audio.RATE

    @cached_property
    def columns(self) -> list[str]:
        return [f"embedding_{number}" for number in range(self(np.zeros((1, self.rate), np.float32)).shape[1])]

    def __call__(self, clips: np.ndarray) -> np.ndarray:
        """(clips, samples) to float32 (clips, dimensions): each one's mean embedding, scaled to length 1."""
        return normalize(np.stack([embed_samples(self.network, clip).mean(axis=0, dtype=np.float32) for clip in clips]))

    def to_json(self) -> dict[str, Any]:
        return {"network": self.network.spec.to_json()}
