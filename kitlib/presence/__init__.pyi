from .labels import propose_bird_free as propose_bird_free
from .labels import strong_labels as strong_labels
from .settings import Settings as Settings
from .sources import open_sources as open_sources
from .study import Study as Study
from .study import gather_clips as gather_clips
