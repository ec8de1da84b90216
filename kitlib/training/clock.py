"""A training loop's time: what a step and a validation take, and what still fits."""

import math
import time
from dataclasses import dataclass, field

_OVERRUN_S = 2  # a validation may take this from the time that is kept for the export


@dataclass
class Clock:
    """Times are seconds on the monotonic clock. The schedule ends at `deadline`, and the machine at `session_end`."""

    deadline: float = math.inf
    session_end: float = math.inf
    validation_batches: float = 0.0
    began: float = field(default_factory=lambda: time.monotonic())
    steps: int = 0  # taken in this call
    step_s: float = 0.0
    validation_s: float = 0.0

    @property
    def knows_pace(self) -> bool:
        """The first step is a slow one: readers start, and cuDNN tunes itself."""
        return self.steps > 1

    def count_step(self, seconds: float) -> None:
        self.step_s = 0.8 * self.step_s + 0.2 * seconds if self.knows_pace else seconds
        if not self.steps:
            self.began = time.monotonic()
        self.steps += 1

    def share_left(self) -> float:
        """Of the time for steps, which leaves up to a tenth of all for the last validation."""
        now = time.monotonic()
        last_validation_s = min(self._next_validation_s, (self.deadline - self.began) / 10)
        left = max(0, self.deadline - now - self.step_s - last_validation_s)
        return left / (left + now - self.began)

    def can_validate(self) -> bool:
        return self._fits(self._next_validation_s - _OVERRUN_S)

    def can_step(self) -> bool:
        return self._fits(self.step_s if self.knows_pace else 0)

    def _fits(self, seconds: float) -> bool:
        """The first validation and the first step are always allowed, so that every call makes progress."""
        return not self.steps or time.monotonic() + seconds < min(self.deadline, self.session_end)

    @property
    def _next_validation_s(self) -> float:
        """Until it has been timed, a validation is taken to need half a training step per batch."""
        return self.validation_s or self.step_s * self.validation_batches / 2
