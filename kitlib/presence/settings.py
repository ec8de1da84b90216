"""The settings of the three iterates. The defaults are the model card's, but for the cap."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Literal

from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from xgboost import XGBClassifier

from kitlib.base.errors import KitError
from kitlib.base.settings import Checked, Count, Positive, Share
from kitlib.inference.run import Run
from kitlib.presence.embeddings import EmbeddingFeatures
from kitlib.presence.features import ClipFeatures

LEARNERS = {
    "random_forest": RandomForestClassifier,
    "gradient_boosting": GradientBoostingClassifier,
    "xgboost": partial(XGBClassifier, n_jobs=1),  # fits run side by side, a core each
}
Learner = Literal["random_forest", "gradient_boosting", "xgboost"]
Seconds = Annotated[float, 0, 600]
_FOR_THE_24 = (
    "grid_trees",
    "grid_depths",
    "first_learners",
    "second_learners",
    "trees",
    "depths",
    "rate",
    "percentiles",
)


@dataclass(frozen=True)
class Settings(Checked):
    """Lists of three are for the first, second and third iterate; lists of two for the second and third."""

    noun = "presence setting"

    grid_trees: tuple[Count, ...] = (10, 20, 50)
    grid_depths: tuple[Count, ...] = (5, 10, 20)
    first_learners: tuple[Learner, ...] = ("random_forest", "gradient_boosting", "xgboost")
    second_learners: tuple[Learner, ...] = ("xgboost",)
    trees: tuple[Count, Count, Count] = (20, 50, 50)
    depths: tuple[Count, Count, Count] = (5, 10, 5)
    repeats: tuple[Count, Count, Count] = (5, 10, 10)  # of the 75/25 split
    thresholds: tuple[Share, Share] = (0.75, 0.90)  # a bird recording's clips are kept above this probability,
    short_s: tuple[Seconds, Seconds] = (15.0, 0.0)  # or if the recording is at most this long
    copies: Annotated[int, 0, 100] = 5
    max_clips: Count = 20_000  # of the labelled sets, and again of the competitions, before copies are made
    seed: Annotated[int, 0, 2**31] = 0
    rate: Count = ClipFeatures.rate
    percentiles: tuple[Positive, ...] = ClipFeatures.percentiles
    embeddings: str = ""  # a run's folder: logistic regression on its embeddings replaces trees on the 24 features

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.grid_trees and self.grid_depths and self.first_learners and self.second_learners):
            raise KitError("The lists of a grid's trees, depths and learners must not be empty.")
        ClipFeatures(self.rate, self.percentiles)  # checks them
        for name in _FOR_THE_24:
            if self.embeddings and getattr(self, name) != getattr(Settings, name):
                raise KitError(f"{name} is for the trees on the 24 features, and would do nothing with embeddings.")

    @cached_property
    def features(self) -> ClipFeatures | EmbeddingFeatures:
        if self.embeddings:
            return EmbeddingFeatures(Run.open(self.embeddings).embedder.network())
        return ClipFeatures(self.rate, self.percentiles)
