"""The backbones of past prize winners, with random weights, through training, export and scoring.

Usage: python tests/benchmarks/backbones.py [TIMM_NAME ...]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import kitlib
from kitlib.competition.demo import make_demo
from kitlib.inference.chunks import file_timelines

WINNERS = [
    "efficientvit_b0",
    "mnasnet_100",
    "hgnetv2_b0",
    "regnety_008",
    "seresnext26t_32x4d",
    "eca_nfnet_l0",
    "tf_efficientnet_b3",
    "tf_efficientnetv2_s",
    "convnext_tiny",
    "convnextv2_tiny",
]
# The `gpu` recipe, cut down to what a CPU does in seconds.
BRIEF = {"pretrained": False, "steps": 2, "batch_size": 2, "bands": 64, "validation_clips": 2, "n_folds": 3}


def main(names):
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        demo = kitlib.read_competition(make_demo(Path(scratch, "demo")))
        for name in names:
            try:
                run = kitlib.train(demo, kitlib.get_recipe("gpu", predictor=name, **BRIEF), Path(scratch, name))
            except kitlib.KitError as error:
                print(f"{name}: {error}", flush=True)
                failed.append(name)
                continue
            network, began = run.network(), time.process_time()
            (timeline,) = file_timelines([network], demo.soundscapes["path"][0], 2.5)
            seconds = (time.process_time() - began) * 60 / timeline.duration_s
            assert np.isfinite(timeline.logits).all()
            print(f"{name}: {run.spec.geometry}, {seconds:.2f} CPU seconds per minute of audio", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:] or WINNERS)
