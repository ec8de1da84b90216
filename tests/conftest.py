import os
from pathlib import Path

import pytest
import torch

import kitlib
from kitlib.competition.demo import make_demo
from kitlib.ensemble.oof import predict_oof
from kitlib.ensemble.search import search
from kitlib.inference.bundle import pack


@pytest.fixture(scope="session")
def real_data():
    """The folder of real recordings and tables."""
    if not os.environ.get("KITLIB_TEST_DATA"):
        pytest.skip("KITLIB_TEST_DATA is not set")
    return Path(os.environ["KITLIB_TEST_DATA"]).absolute()


@pytest.fixture(scope="module")
def without_gpu():
    """For tests that need equal bits from two processes, or that watch Python calls which a GPU replays."""
    torch.cuda.is_available()  # CUDA reads its variable once, and later modules want their GPU
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        yield


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The synthetic competition. Shared: tests must not change it."""
    return kitlib.read_competition(make_demo(tmp_path_factory.mktemp("data") / "demo"))


@pytest.fixture(scope="session")
def trained(demo, tmp_path_factory):
    """A work folder with the runs "first" and "second" (fold 0), blend.json and bundle/. Shared: copy to change."""
    work = tmp_path_factory.mktemp("trained")
    runs = [
        kitlib.train(demo, kitlib.get_recipe("demo", steps=80, **overrides), work / "runs" / name)
        for name, overrides in {"first": {}, "second": {"pooling": "attention", "hop": 800}}.items()
    ]
    blend = search(predict_oof(demo, runs, work))
    blend.save(work / "blend.json")
    pack(blend, runs, work / "bundle")
    return work
