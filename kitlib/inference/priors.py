"""Site and hour priors: how much more, or less, than usual each class calls at a place and a time of day."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from kitlib.competition.labels import label_matrix
from kitlib.competition.reader import Competition

_SHRINKAGE = 1.0  # in files: the weight of the broader rate that a rate is shrunk towards


def call_rates(competition: Competition) -> list[dict[str, Any]]:
    """For each labelled soundscape: its `site`, `hour` and `group`, and each class's share of its windows."""
    windows = competition.windows
    calls = pd.DataFrame(label_matrix(windows["labels"], competition.classes), columns=competition.classes)
    rates = calls.groupby(windows["file"].to_numpy()).mean()
    places = competition.soundscapes.set_index("file").loc[rates.index]
    return [
        {
            "site": place.site,
            "hour": None if np.isnan(place.hour) else place.hour,
            "group": place.group,
            "rates": shares[shares > 0].round(4).to_dict(),
        }
        for place, (_, shares) in zip(places.itertuples(), rates.iterrows())
        if place.site or not np.isnan(place.hour)
    ]


class Priors:
    """From `call_rates`. The rates of an hour, a site and that site's hour are each shrunk towards the one before."""

    def __init__(self, files: Sequence[dict[str, Any]], classes: Sequence[str]) -> None:
        self.files = pd.DataFrame(files, columns=["site", "hour", "group"])
        self.rates = pd.DataFrame([file["rates"] for file in files], columns=classes).fillna(0).to_numpy(float)

    def shift(self, site: str, hour: float, without: str | None = None) -> np.ndarray:
        """(1, classes) log-odds against each class's rate overall. The files of the group `without` are left out."""
        usable = (self.files["group"] != without).to_numpy()
        at_site = (self.files["site"] == site).to_numpy() & bool(site)
        at_hour = (self.files["hour"] == hour).to_numpy()
        rate = overall = (self.rates[usable].sum(axis=0) + 0.1) / (usable.sum() + 1)
        for level in (usable & at_hour, usable & at_site, usable & at_site & at_hour):
            rate = (self.rates[level].sum(axis=0) + _SHRINKAGE * rate) / (level.sum() + _SHRINKAGE)
        return (logit(rate) - logit(overall))[None].astype(np.float32)
