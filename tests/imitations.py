"""Small ONNX models with the inputs, outputs and label files of Perch v2's and BirdNET 2.4's public exports.

They measure the level at 24 pitches, and name some of the demo's species by theirs.
"""

import dataclasses
import warnings

import numpy as np
import onnx
import torch

from kitlib.competition.demo import SPECIES

NAMES = {code: f"{name.split()[-1]} {code.strip('0123456789') or 'prima'}is" for code, (name, *_) in SPECIES.items()}
NAMES["47158son01"] = "Cricket sonotype"
KNOWN = ["lowowl", "whithr", "yelmon", "triwre"]
# The outputs: what is known, a relative of the finch, and strangers that never sound.
LABELS = [*(NAMES[code] for code in KNOWN), "Finch vicina", *(f"Aliena {letter * 3}" for letter in "abcdefghijklmno")]
_PITCHES = [
    *(SPECIES[code][2] for code in [*KNOWN, "risfin", "0123", "47158son01", "falwar"]),
    *np.geomspace(500, 9000, 16),
]


def with_scientific_names(demo):
    return dataclasses.replace(demo, taxonomy=demo.taxonomy.assign(scientific_name=[NAMES[c] for c in demo.classes]))


class Levels(torch.nn.Module):
    def __init__(self, rate, scale, offset):
        super().__init__()
        size = rate // 100
        phases = 2 * torch.pi * torch.tensor(_PITCHES).float() * torch.arange(size)[:, None] / rate
        self.register_buffer("basis", torch.cat([phases.sin(), phases.cos()], 1) * torch.hann_window(size)[:, None])
        self.scale, self.offset = scale, offset

    def forward(self, waves):
        power = (waves.reshape(1, -1, len(self.basis)) @ self.basis).square().reshape(1, -1, 4, 2, 24).sum((2, 3))
        embedding = (power.amax(1) + 1e-6).log() - (power + 1e-6).log().mean(1)
        sounding = torch.nn.functional.pad((embedding[:, :5] - 1.6).clamp(max=9) / 4, (0, len(LABELS) - 5))
        return embedding, embedding[:, None, None], power, self.scale * sounding + self.offset


def _export(folder, module, size, names, **saving):
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            (torch.zeros(1, size),),
            folder / "model.onnx",
            dynamo=False,
            input_names=names[:1],
            output_names=names[1:],
        )
    onnx.save(onnx.load(folder / "model.onnx"), folder / "model.onnx", **saving)


def perch(folder):
    """Softmax logits, among four outputs, with its weights in a second file. Returns the entry for `outside`."""
    names = ["inputs", "embedding", "spatial_embedding", "spectrogram", "label"]
    _export(folder, Levels(32_000, 3, 6), 160_000, names, save_as_external_data=True, location="model.onnx.data")
    (folder / "labels.csv").write_bytes("\r\n".join(["inat2024_fsd50k", *LABELS, ""]).encode())
    return {"model": str(folder / "model.onnx"), "labels": str(folder / "labels.csv"), "rate": 32_000, "window_s": 5}


def birdnet(folder):
    """Sigmoid logits of 3 s at 48 kHz from a last linear layer, and no other output."""
    module, last = Levels(48_000, 3, -7), torch.eye(len(LABELS)) * 1.01
    module.register_forward_hook(lambda *arguments: arguments[-1][-1] @ last)
    _export(folder, module, 144_000, ["input", "output"])
    (folder / "labels.txt").write_text("".join(f"{name}_Common Name {row}\n" for row, name in enumerate(LABELS)))
    return {"model": str(folder / "model.onnx"), "labels": str(folder / "labels.txt"), "rate": 48_000, "window_s": 3}
