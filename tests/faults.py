"""A scorer that misbehaves on cue. Worker processes import it from here."""

import os
import time
from pathlib import Path

from kitlib import KitError
from kitlib.inference.bundle import Scorer

PATIENCE_S = 120  # what never happens must fail its test, and not hang it


def wait_until(happened):
    deadline = time.monotonic() + PATIENCE_S
    while not happened():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)


class FaultyScorer(Scorer):
    """With DEAD_STARTS, a file that a crash leaves, no worker starts after a crash."""

    def __init__(self, *arguments):
        self.mark = Path(os.environ["DEAD_STARTS"]) if "DEAD_STARTS" in os.environ else None
        if self.mark and self.mark.exists():
            self.mark.write_text("failed start")
            raise KitError("out of memory")
        super().__init__(*arguments)

    def __call__(self, path, members=None):
        if "hang" in path.name:
            time.sleep(3600)
        if "slow" in path.name:
            time.sleep(2)
        if "crash" in path.name:
            if self.mark:
                wait_until(self.mark.with_suffix(".working").exists)
                self.mark.write_text("")
            os.kill(os.getpid(), 9)
        if self.mark:
            self.mark.with_suffix(".working").touch()
            wait_until(lambda: self.mark.exists() and self.mark.read_text())  # the replacement has died too
        return super().__call__(path, members)
