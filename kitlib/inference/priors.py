"""Site and hour priors: how much more, or less, than usual each class calls at a place and a time of day."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from kitlib.competition.labels import label_matrix
from kitlib.competition.reader import Competition

_FILES_OF_DOUBT = 1.0  # each level counts the level above it as this many files


def call_rates(competition: Competition) -> list[dict[str, Any]]:
    """For each labelled soundscape: its `site`, `hour` and `group`, and each class's share of its windows."""
    windows = competition.windows
    classes = competition.classes
    rates = (
        pd.DataFrame(label_matrix(windows["labels"], classes), columns=classes)
        .groupby(windows["file"].to_numpy())
        .mean()
    )
    places = competition.soundscapes.set_index("file").loc[rates.index]
    return [
        {
            "site": site,
            "hour": None if np.isnan(hour) else hour,
            "group": group,
            "rates": shares[shares > 0].round(4).to_dict(),
        }
        for (site, hour, group), (_, shares) in zip(places[["site", "hour", "group"]].to_numpy(), rates.iterrows())
        if site or not np.isnan(hour)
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
            rate = (self.rates[level].sum(axis=0) + _FILES_OF_DOUBT * rate) / (level.sum() + _FILES_OF_DOUBT)
        return (logit(rate) - logit(overall))[None].astype(np.float32)
