"""A scorer that misbehaves on cue. Worker processes import it from here."""

import os
import time

from kitlib.inference.bundle import Scorer


class FaultyScorer(Scorer):
    def __call__(self, path, members=None):
        if "hang" in path.name:
            time.sleep(3600)
        if "crash" in path.name:
            os.kill(os.getpid(), 9)
        return super().__call__(path, members)
