"""Joining an outside model's outputs to the competition's classes."""

import csv
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from kitlib.base.errors import KitError
from kitlib.competition.reader import Competition
from kitlib.competition.species import ClassFinder
from kitlib.files.storage import StrPath
from kitlib.files.tables import numbers, read_table, refuse_cells

_MOST_LABEL_BYTES = 1 << 26
_BINOMIAL = re.compile(r"[A-Z][a-z]+ [a-z-]{3,}( [a-z-]+)?")


def read_class_map(class_map: StrPath | Mapping[str, int], competition: Competition) -> dict[str, int]:
    """Each class's column, from a mapping or a table with the columns `class` and `index`."""
    if not isinstance(class_map, Mapping):
        table = read_table(class_map, ["class", "index"])
        table = table[table["class"] != ""]
        indices = numbers(table, "index")
        refuse_cells(table, "index", ~((indices >= 0) & (indices % 1 == 0)), "is not a whole number from 0")
        refuse_cells(table, "class", table["class"].duplicated(), "is listed twice")
        class_map = dict(zip(table["class"], indices))
    spell = ClassFinder(competition.names).spell
    columns = {spell(str(name)): int(index) for name, index in class_map.items()}
    return {name: columns[name] for name in competition.classes if name in columns}


def read_labels(path: StrPath, outputs: int) -> list[list[str]]:
    """The names of each of a model's `outputs`, from its label file: a line each, perhaps below a header.

    A line holds one name or several, such as `Genus species_Common Name`, or the cells of a table.
    """
    try:
        if Path(path).stat().st_size > _MOST_LABEL_BYTES:
            raise KitError(f"{path} is larger than the limit of {_MOST_LABEL_BYTES >> 20} MiB for a label file.")
        lines = [line for line in Path(path).read_text(encoding="utf-8-sig").splitlines() if line.strip(" ,;\t")]
    except (OSError, UnicodeDecodeError) as error:
        raise KitError(f"{path} cannot be read as UTF-8 text: {error}") from error
    cells = csv.reader(re.sub("[;\t]", ",", line) for line in lines)
    rows = [[name.strip() for cell in row for name in (*cell.split("_"), cell.replace("_", " "))] for row in cells]
    above = rows[: max(0, len(rows) - outputs)]
    rows = rows[-outputs:]
    is_species = any(_BINOMIAL.fullmatch(name) and not name.endswith(" name") for row in above for name in row)
    if len(rows) < outputs or len(above) > 1 or is_species:
        raise KitError(
            f"{path} has {len(lines):,} labels, but the model's scores have {outputs:,} columns. "
            "It needs a line for each, below at most one of headings."
        )
    # A table may be in another order than the outputs, if it numbers them.
    return (
        sorted(rows, key=lambda row: int(row[0])) if {row[0] for row in rows} == set(map(str, range(outputs))) else rows
    )


def match_labels(labels: list[list[str]], competition: Competition) -> tuple[dict[str, int], dict[str, list[int]]]:
    """Each class's column by scientific name, code or common name, and for the others their relatives' columns.

    A relative is of the same genus, and no class of the competition itself.
    """
    by_scientific_name = {code: ["", scientific] for code, (_, scientific) in competition.names.items()}
    found: dict[str, int] = {}
    # The later match wins: a retrained output over the first, and a scientific name or code over a common name.
    for finder in map(ClassFinder, (competition.names, by_scientific_name)):
        for column, names in enumerate(labels):
            # A code of digits is a taxon's id, and could be taken for a row's number.
            found |= {code: column for name in names if not name.isdigit() for code in finder.fitting(name)}
    columns = {code: found[code] for code in competition.classes if code in found}
    by_genus = defaultdict(list)
    for column in sorted(set(range(len(labels))) - set(columns.values())):
        for genus in {name.split()[0] for name in labels[column] if _BINOMIAL.fullmatch(name)}:
            by_genus[genus].append(column)
    genera = competition.taxonomy["scientific_name"].drop(list(columns)).str.partition(" ").get(0, {})
    return columns, {code: by_genus[genus] for code, genus in genera.items() if genus in by_genus}
