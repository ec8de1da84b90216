"""How many cores this process really has."""

import joblib


def usable_cores() -> int:
    """The count that CPU affinity and a container's quota leave."""
    return joblib.cpu_count()
