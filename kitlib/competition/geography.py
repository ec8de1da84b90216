"""Where species have been recorded, for the geographic ideas of Schlüter 2021, section 6."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError

EARTH_RADIUS_KM = 6371.0


def distances_km(recordings: pd.DataFrame, place: Sequence[float]) -> np.ndarray:
    """Great-circle distances to a (latitude, longitude) in degrees; NaN for recordings without coordinates."""
    if len(place) != 2 or abs(place[0]) > 90 or abs(place[1]) > 180:
        raise KitError(f"A place is [latitude, longitude] in degrees, not {place!r}.")
    if recordings["latitude"].isna().all():
        raise KitError("The training table has no coordinates, so nothing can be chosen or weighted by distance.")
    latitude, longitude = np.radians(recordings[["latitude", "longitude"]].to_numpy(float)).T
    north, east = np.radians(place)
    haversine = (
        np.sin((latitude - north) / 2) ** 2 + np.cos(latitude) * np.cos(north) * np.sin((longitude - east) / 2) ** 2
    )
    return 2 * EARTH_RADIUS_KM * np.arcsin(np.sqrt(haversine.clip(0, 1)))


def species_near(recordings: pd.DataFrame, place: Sequence[float], radius_km: float = 60) -> list[str]:
    """The classes with a recording within `radius_km` of `place`."""
    species = sorted(set(recordings["primary_label"][distances_km(recordings, place) <= radius_km]))
    if not species:
        raise KitError(f"No recording was made within {radius_km:g} km of {list(place)}.")
    return species


def distance_weights(recordings: pd.DataFrame, place: Sequence[float], power: float) -> np.ndarray:
    """Loss weights 1 / sqrt(1 + (d / 500 km)^power). Recordings without coordinates get the median weight."""
    weights = 1 / np.sqrt(1 + (distances_km(recordings, place) / 500) ** power)
    return np.nan_to_num(weights, nan=np.nanmedian(weights))
