"""The one reader of users' tables, and the one writer of tables that end up in a spreadsheet."""

import csv
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from kitlib.base.errors import KitError, listing
from kitlib.files.storage import StrPath, write_text

MAX_BYTES = 1 << 30
MAX_ROWS = 5_000_000
_SEPARATORS = ",;\t|"
_TITLE_LINES = 30
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?")


class MissingColumn(KitError):
    """A table has no header with the columns that were asked for."""


def column_key(name: str) -> str:
    """A column's name in lower case with underscores."""
    return re.sub(r"[\s-]+", "_", name.lower())


def read_table(
    path: StrPath,
    required: Sequence[str],
    keep_case: bool = False,
    free_text: bool = False,
    whole: bool = False,
    column_name: Callable[[str], str] = column_key,
) -> pd.DataFrame:
    """Read a delimited UTF-8 table with every cell as text, as typed but for surrounding space.

    The header is the first line that has the `required` columns, under any separator and in any letter case.
    Column names come back in lower case with underscores, or as `column_name` spells them. With `keep_case` only the
    required ones do.
    The index holds line numbers, and `attrs["path"]` the file, for error messages. `attrs["header"]` is as typed.
    With `free_text`, the remarks that Raven writes stop nothing: in the system's encoding, and with bare quotes.
    With `whole`, columns without a name stay, so that `update_table` can write all of it back.
    """
    path = Path(path)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise KitError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB for a table.")
        with path.open(encoding="utf-8-sig", errors="replace" if free_text else "strict", newline="") as file:
            skipped, separator, typed = _find_header(path, file, required, column_name)
            bare = '"' if free_text and separator == "\t" else ""
            reader = csv.reader(
                file, delimiter=separator, quotechar=None if bare else '"', skipinitialspace=True, strict=True
            )
            rows = {}
            for row in reader:
                cells = [cell.strip().strip(bare) for cell in row]
                line = skipped + reader.line_num
                if any(cells[len(typed) :]):
                    remedy = "Take the tab out of its cell" if bare else f"Quote cells with {separator!r}"
                    raise KitError(f"{path}, line {line}: more cells than the header has. {remedy}.")
                if any(cells) and cells != typed:
                    rows[line] = cells[: len(typed)] + [""] * (len(typed) - len(cells))
                if len(rows) > MAX_ROWS:
                    raise KitError(f"{path} has more than the limit of {MAX_ROWS:,} rows.")
    except UnicodeDecodeError as error:
        raise KitError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    except OSError as error:
        raise KitError(f"{path} cannot be read: {error.strerror}.") from error
    except csv.Error as error:
        raise KitError(f"{path} is not a well-formed table: {error}. Is a quote left open?") from error
    names = [name if keep_case and column_name(name) not in required else column_name(name) for name in typed]
    table = pd.DataFrame(list(rows.values()), index=list(rows), columns=names, dtype=object)
    if whole:
        table.columns = [name or " " * (number + 1) for number, name in enumerate(names)]
    table = table.loc[:, table.columns != ""]
    if table.columns.has_duplicates:
        raise KitError(f"{path} has more than one column named {listing(table.columns[table.columns.duplicated()])}.")
    table.attrs = {"path": str(path), "separator": separator, "header_line": skipped, "header": typed}
    return table


def folded(name: str) -> str:
    """What is the same for a name in any letter case, and in composed or decomposed Unicode, which macOS writes."""
    return unicodedata.normalize("NFC", name).casefold()


def _find_header(
    path: Path, lines: Iterable[str], required: Sequence[str], column_name: Callable[[str], str]
) -> tuple[int, str, list[str]]:
    near_misses = []
    for number, line in enumerate(itertools.islice(lines, _TITLE_LINES), 1):
        for separator in _SEPARATORS:
            names = [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
            missing = [name for name in required if name not in map(column_name, names)]
            if not missing:
                return number, separator, names
            # The likeliest header lacks the fewest columns, and is the first line that is more than a title.
            names = list(filter(None, names))
            near_misses.append(((len(missing), len(names) < 2, number, -len(names)), missing, names))
    _, missing, names = min(near_misses, default=((), list(required), []))
    raise MissingColumn(
        f"{path} has no header with the column {listing(missing)} in its first {_TITLE_LINES} lines. "
        f"Its columns are: {listing(names, 20)}."
    )


def refuse_cells(table: pd.DataFrame, column: str, bad: pd.Series, problem: str) -> None:
    """Raise for the first cell of `column` where `bad` holds, naming its file, line and value."""
    if bad.any():
        line = bad.idxmax()
        raise KitError(f"{table.attrs['path']}, line {line}: {column} {table.at[line, column]!r} {problem}.")


def numbers(table: pd.DataFrame, column: str) -> pd.Series:
    """A column as floats, with decimal points or commas. Empty cells, or a missing column, give NaN."""
    if column not in table:
        return pd.Series(np.nan, index=table.index)
    values = _floats(table[column])
    refuse_cells(table, column, values.isna() & ~table[column].str.lower().isin(_MISSING), "is not a number")
    return values


def seconds(table: pd.DataFrame, column: str) -> pd.Series:
    """A column of times, given as seconds or as h:mm:ss, in seconds."""
    text = table[column]
    refuse_cells(table, column, text.str.count(":") == 1, "could be m:ss or h:mm. Write h:mm:ss or seconds")
    # Tables with semicolons come from places that write 1200 as 1.200. Another cell may settle what the mark means.
    mark = "." if table.attrs["separator"] == ";" else ","
    grouped = text.str.fullmatch(rf"[1-9]\d{{0,2}}[{mark}]\d{{3}}").astype(bool)
    if not text[~grouped].str.fullmatch(rf"\d+[{mark}]\d+").any():
        remedy = "End decimals with a further 0, and write thousands without it"
        refuse_cells(table, column, grouped, f"could have {mark!r} for decimals or for thousands. {remedy}")
    clock = text.str.extract(r"^(\d+):([0-5]?\d):([0-5]?\d(?:[.,]\d+)?)$").fillna("")
    values = _floats(text).fillna(_floats(clock[0]) * 3600 + _floats(clock[1]) * 60 + _floats(clock[2]))
    refuse_cells(table, column, ~(values >= 0), "is not a time in h:mm:ss, or in seconds without thousands separators")
    return values


def _floats(text: pd.Series) -> pd.Series:
    plain = text.astype(str).str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
    return pd.to_numeric(plain, errors="coerce").astype(float).replace([np.inf, -np.inf], np.nan)


def as_text(cell: object) -> object:
    """A cell that a spreadsheet would run as a formula gets a leading quote."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def update_table(table: pd.DataFrame, path: Path, as_read: dict) -> None:
    """Write back a user's table as it is, with the title and separator that the `attrs` of `read_table` tell of.

    New cells must have been through `as_text`.
    """
    title = path.read_text(encoding="utf-8-sig").splitlines(True)[: as_read["header_line"] - 1] if as_read else []
    rows = table.rename(columns=str.strip).to_csv(sep=as_read.get("separator", ","), index=False, lineterminator="\n")
    write_text(path, "".join([*title, rows]))


def table_text(table: pd.DataFrame, separator: str = ",") -> str:
    """What `write_table` writes."""
    return table.map(as_text).rename(columns=as_text).to_csv(sep=separator, index=False, lineterminator="\n")


def write_table(table: pd.DataFrame, path: StrPath, separator: str = ",") -> None:
    """Write a table for people to open. Text that a spreadsheet would run as a formula gets a leading quote."""
    write_text(path, table_text(table, separator))
