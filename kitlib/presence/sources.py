"""Where labels come from: sets in the DCASE form, a synthetic one, and the taxa of a competition's recordings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from scipy import signal

from kitlib.base.errors import KitError, listing
from kitlib.competition.demo import SPECIES, call
from kitlib.competition.reader import Competition, read_competition
from kitlib.files import audio, mounts
from kitlib.files.storage import StrPath, atomic_folder, refuse_inside, write_manifest
from kitlib.files.tables import read_table, refuse_cells
from kitlib.workspace import input_path

_ANSWERS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def open_sources(
    presence_dirs: Sequence[StrPath], competition_dirs: Sequence[StrPath], competition: Competition, work: Path
) -> tuple[pd.DataFrame, list[Competition]]:
    """The labelled items and the competitions to learn from, as a notebook's parameters name them.

    No `presence_dirs` means synthetic sets. Beside sets that were named, the demo counts only if it is named too.
    """
    sets = [path for path in map(input_path, presence_dirs) if path]
    others = [path for path in map(input_path, competition_dirs) if path]
    for place in sets + others:
        refuse_inside(work, place)
    if not sets and not competition.synthetic and (work / "presence").exists():
        raise KitError(f"Set presence_dirs: a model of synthetic sets would replace the one in {work / 'presence'}.")
    labelled = read_labelled(sets or [make_synthetic_sets(mounts.scratch(work / "demo-presence"))])
    named = {folder.resolve(): folder for folder in others}
    is_named = named.pop(competition.folder.resolve(), None)
    further = [read_competition(folder) for folder in named.values()]
    if sets and competition.synthetic and not is_named:
        return labelled, further
    return labelled, [competition, *further]


def read_labelled(places: Iterable[StrPath]) -> pd.DataFrame:
    """Tables with `itemid` and `hasbird`, or folders that hold them, as `path`, `dataset`, `group` and `label` (0, 1).

    The audio is anywhere below its table's folder. `datasetid` and `group` are optional columns.
    """
    tables = []
    for place in (Path(place).expanduser().absolute() for place in places):
        found = [path for path in sorted(place.rglob("[!.]*.[cC][sS][vV]")) if _is_label_table(path)]
        if not found and not place.is_file():
            raise KitError(f"{place} is not a folder with a UTF-8 CSV table of the columns itemid,datasetid,hasbird.")
        tables += [_read_dcase(path) for path in found or [place]]
    items = pd.concat(tables).drop_duplicates(["path", "label"], ignore_index=True)
    if items["path"].duplicated().any():
        raise KitError(f"Labelled both with and without a bird: {listing(items['path'][items['path'].duplicated()])}.")
    for name, labels in items.groupby("dataset")["label"]:
        if labels.nunique() < 2:
            raise KitError(f"The set {name!r} has only one class (hasbird {labels.iloc[0]}). It needs both 0 and 1.")
    return items


def _is_label_table(path: Path) -> bool:
    with path.open("rb") as file:
        return b"hasbird" in file.read(8192).lower()


def _read_dcase(path: Path) -> pd.DataFrame:
    table = read_table(path, ["itemid", "hasbird"])
    if table.empty:
        raise KitError(f"{path} has no rows.")
    labels = pd.to_numeric(table["hasbird"].str.lower().str.replace(",", ".").replace(_ANSWERS), errors="coerce")
    refuse_cells(table, "hasbird", ~labels.isin([0, 1]), "is neither 0 nor 1")
    files = defaultdict(list)
    for file in audio.audio_in(path.parent.resolve()):
        for name in (file.stem, file.name):
            files[name].append(str(file))
    matches = table["itemid"].map(lambda item: len(files[item]))
    if (matches == 0).any():
        raise KitError(
            f"{path}: {(matches == 0).sum():,} of {len(table):,} items have no audio file below {path.parent}: "
            f"{listing(map(repr, table['itemid'][matches == 0]))}. Unpack the audio beside it, or remove those rows."
        )
    refuse_cells(table, "itemid", matches > 1, "names more than one audio file. Give each set a folder of its own")
    optional = table.reindex(columns=["datasetid", "group"], fill_value="")
    dataset = optional["datasetid"].where(optional["datasetid"] != "", f"{path.parent.name}/{path.stem}")
    group = dataset + "/" + optional["group"].where(optional["group"] != "", table["itemid"])
    paths = [files[item][0] for item in table["itemid"]]
    return pd.DataFrame({"path": paths, "dataset": dataset, "group": group, "label": labels.astype(int)})


def maybe_birds(competition: Competition) -> set[str]:
    """The classes that are birds, or whose taxon nobody has given."""
    return set(competition.taxonomy.index[competition.taxonomy["class_name"].isin(["Aves", "Unknown"])])


def weak_labels(competition: Competition) -> pd.DataFrame:
    """Recordings as `path`, `dataset`, `group`, `species` and `label`: 1 for birds, 0 for other taxa.

    A recording of another taxon that lists a bird in the background is neither, and is left out.
    """
    birds = maybe_birds(competition)
    recordings = competition.recordings
    table = recordings[["path", "id", "primary_label"]].rename(columns={"id": "group", "primary_label": "species"})
    table = table.assign(dataset=competition.folder.name, label=table["species"].isin(birds).astype(int))
    return table[(table["label"] == 1) | recordings["secondary_labels"].map(birds.isdisjoint).astype(bool)]


def make_synthetic_sets(folder: StrPath) -> Path:
    """Write two small DCASE sets of the demo's made-up calls, in different noise, unless they are there already."""
    folder = Path(folder)
    rng = np.random.default_rng(1)
    if (folder / "synthetic.json").exists():
        return folder
    birds = [code for code, species in SPECIES.items() if species[1] == "Aves"]
    others = [code for code in SPECIES if code not in birds]
    with atomic_folder(folder, "synthetic") as scratch:
        rows = []
        for number in range(192):
            name, colour = ("synthetic-hiss", 0.0) if number < 96 else ("synthetic-rumble", 0.5)
            samples = signal.lfilter([1], [1, -colour - rng.uniform(0, 0.45)], rng.normal(size=3 * audio.RATE))
            samples *= 0.02 / samples.std()
            if number % 4:  # half have a bird, a quarter another animal, a quarter nothing
                sound = call(rng.choice(birds if number % 2 else others), rng)
                samples[: len(sound)] += rng.uniform(0.05, 0.5) * sound
            soundfile.write(scratch / f"{number:03}.flac", samples, audio.RATE)
            rows.append((f"{number:03}", name, number % 2, number // 8))
        pd.DataFrame(rows, None, ["itemid", "datasetid", "hasbird", "group"]).to_csv(scratch / "sets.csv", index=False)
        write_manifest(scratch, "synthetic", {"about": "Synthetic audio generated by kitlib."})
    return folder
