"""What the model is for: strong labels for a competition's recordings, and proposals for a noise folder."""

from pathlib import Path

import pandas as pd
import soundfile

from kitlib.competition.reader import Competition
from kitlib.files import audio
from kitlib.files.storage import StrPath, atomic_folder, refuse_inside, write_manifest
from kitlib.presence.clips import CLIP_S, Extractor
from kitlib.presence.model import PresenceModel
from kitlib.presence.sources import maybe_birds

COLUMNS = ["file", "start", "end", "probability"]
_BIRD_FREE_BELOW = 0.1


def strong_labels(model: PresenceModel, competition: Competition, work_dir: StrPath | None = None) -> pd.DataFrame:
    """`file`, `start`, `end` (seconds) and `probability` for every clip of every bird recording.

    Other taxa get no rows: the model was taught that their calls are absence.
    """
    recordings = competition.recordings[competition.recordings["primary_label"].isin(maybe_birds(competition))]
    clips = Extractor(model.features)(recordings["path"], work_dir)
    names = dict(zip(recordings["path"], recordings["filename"]))
    return clips.assign(file=clips["path"].map(names), probability=model.predict_clips(clips).round(4))[COLUMNS]


def propose_bird_free(labels: pd.DataFrame, competition: Competition, folder: StrPath, most: int = 24) -> pd.DataFrame:
    """Write the least likely clips into `folder`, one per recording, and return their rows with the new `path`.

    Never proposed: a recording's best clip, digital silence, and recordings that list other species.
    """
    refuse_inside(folder, competition.folder)
    alone = competition.recordings[competition.recordings["secondary_labels"].map(len) == 0]
    sources = dict(zip(alone["filename"], alone["path"]))
    ranked = labels.sort_values("probability", kind="stable")
    is_best = ~ranked.duplicated("file", keep="last")
    is_whole = ranked["end"] - ranked["start"] == CLIP_S
    ranked = ranked[~is_best & is_whole & ranked["file"].isin(sources) & (ranked["probability"] < _BIRD_FREE_BELOW)]
    written: dict[str, tuple] = {}
    with atomic_folder(folder, "proposals") as scratch:
        for row in ranked.drop_duplicates("file")[COLUMNS].itertuples(index=False):
            if len(written) >= most:
                break
            name = f"{Path(row.file).stem}__{row.start:.0f}s.flac"
            samples = audio.read_excerpt(sources[row.file], row.start, CLIP_S)
            if name not in written and samples.std() > audio.SILENT_PEAK:
                soundfile.write(scratch / name, samples.clip(-1, 1), audio.RATE)
                written[name] = (*row, str(Path(folder, name)))
        write_manifest(scratch, "proposals", {"about": "Model-labelled as bird-free. Listen before you use them."})
    return pd.DataFrame(written.values(), columns=[*COLUMNS, "path"])
