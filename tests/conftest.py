import os
from pathlib import Path

import pytest

import kitlib
from kitlib.competition.demo import make_demo


@pytest.fixture(scope="session")
def real_data():
    """The folder of real recordings and tables."""
    if not os.environ.get("KITLIB_TEST_DATA"):
        pytest.skip("KITLIB_TEST_DATA is not set")
    return Path(os.environ["KITLIB_TEST_DATA"]).absolute()


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The synthetic competition. Shared: tests must not change it."""
    return kitlib.read_competition(make_demo(tmp_path_factory.mktemp("data") / "demo"))
