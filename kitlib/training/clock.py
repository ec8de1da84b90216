"""A training loop's time: what a step and a validation take, and what still fits before the deadline."""

import time
from dataclasses import dataclass

_OVERRUN_S = 2  # a validation may take this from the time that is kept for the export


@dataclass
class Clock:
    """Times are seconds on the monotonic clock."""

    began: float
    deadline: float
    validation_batches: float
    steps: int = 0  # taken in this call
    step_s: float = 0.0
    validation_s: float = 0.0

    def count_step(self, seconds: float) -> None:
        # The first step is a slow one, so the average starts with the second.
        self.step_s = 0.8 * self.step_s + 0.2 * seconds if self.steps > 1 else seconds
        self.began = self.began if self.steps else time.monotonic()  # the readers' start and cuDNN's tuning are over
        self.steps += 1

    @property
    def _next_validation_s(self) -> float:
        """Until it has been timed, a validation is taken to need half a training step per batch."""
        return self.validation_s or self.step_s * self.validation_batches / 2

    def share_left(self) -> float:
        """Of the time for steps, which leaves up to a tenth of all for the last validation."""
        now, last_validation_s = time.monotonic(), min(self._next_validation_s, (self.deadline - self.began) / 10)
        left = max(0, self.deadline - now - self.step_s - last_validation_s)
        return left / (left + now - self.began)

    def can_validate(self) -> bool:
        """The first validation and the first step are always allowed, so that every call makes progress."""
        return not self.steps or time.monotonic() + self._next_validation_s < self.deadline + _OVERRUN_S

    def can_step(self) -> bool:
        return not self.steps or time.monotonic() + self.step_s * (self.steps > 1) < self.deadline
