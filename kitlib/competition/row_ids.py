"""The form of a row id, as a template such as `{file}_{end}`, and how to read it from a sample submission."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kitlib.base.errors import KitError, listing

# Templates are the user's text. They are filled in by this pattern, since str.format can reach attributes.
_FIELD = re.compile(r"\{(start|end|start_ms|end_ms|index|number)(?::(0\d)?(?:\.(\d)f|d)?)?\}")
_NUMBER = r"\d+(?:\.\d+)?"
_SUFFIX = r"(?:\.(?:ogg|wav|flac|mp3))?"
_WORD = "class|segment|seg|chunk|window|win|clip|part|start|end|t"
_GAP = rf"{_SUFFIX}[\W_]+(?:(?:{_WORD})[\W_]*)*"  # between a file's name and its window
_CLOCK = re.compile(r"(?<!\d)(00\D|0[:m])0\d\D*$")  # in 00:00:05, the minutes are no part of the file's name
_WINDOW_FIELDS = ["end", "start", "index", "number", "end_ms", "start_ms", "start end", "start_ms end_ms"]
_ROWS_READ = 5000  # of a full sample, which may have a million
_LONGEST_WINDOW_S = 60


@dataclass(frozen=True)
class RowId:
    """A template, for windows of `window_s`. Without a field for the window, it gives one row to a file."""

    template: str
    window_s: float

    @property
    def fields(self) -> list[str]:
        """Those that tell the window."""
        return [field[1] for field in _FIELD.finditer(self.template)]

    @property
    def is_timed(self) -> bool:
        return bool(set(self.fields) - {"index", "number"})

    def check(self, per_class: bool) -> None:
        """Raise unless the template has only known fields, and `{class}` just where each class has a row."""
        names = sorted(re.findall(r"\{[^{}]*\}?|\}", _FIELD.sub("", self.template)))
        if names != (["{class}", "{file}"] if per_class else ["{file}"]):
            raise KitError(
                f"row_id {self.template!r} must have {'{file} and {class}' if per_class else '{file}'} once. Its other "
                "fields may be {start}, {end}, {start_ms}, {end_ms}, {index} (from 0) and {number} (from 1), "
                "padded as in {end:03} or with decimals as in {end:.1f}."
            )

    def _value(self, field: str, window: int) -> float:
        count = window + 1 if field in ("end", "end_ms", "number") else window
        if field in ("index", "number"):
            return count
        return count * self.window_s * (1000 if field.endswith("_ms") else 1)

    def at(self, window: int) -> str:
        """The template with the numbers of a window, counted from 0, filled in."""

        def fill(field: re.Match[str]) -> str:
            name, width, decimals = field.groups()
            value = self._value(name, window)
            text = f"{value:.{decimals}f}" if decimals else f"{value:.10g}"
            return text.zfill(int(width or 0))

        return _FIELD.sub(fill, self.template)

    def read(self, rows: Sequence[str], classes: Sequence[str]) -> "Reading | None":
        """What the template makes of these rows. None unless it would write each, with no window between them."""
        pattern = _FIELD.sub("{window}", self.template)
        pattern = re.escape(pattern).replace(r"\{window\}", f"(?P<window>{_NUMBER})", 1).replace(r"\{window\}", _NUMBER)
        pattern = pattern.replace(r"\{file\}", "(?P<file>.+?)")
        pattern = pattern.replace(r"\{class\}", f"(?P<class>{'|'.join(map(re.escape, classes))})")
        files = set[str]()
        windows = list[int]()
        for row in rows:
            if not (match := re.fullmatch(pattern, row)):
                return None
            window = self._window(float(match["window"])) if self.fields else 0
            written = self.at(window).replace("{class}", match.groupdict().get("class", ""))
            if window < 0 or written.replace("{file}", match["file"]) != row:
                return None
            files.add(match["file"])
            windows.append(window)
        return Reading(self, files, windows) if math.gcd(*(window - windows[0] for window in windows)) <= 1 else None

    def _window(self, value: float) -> int:
        first, second = (self._value(self.fields[0], window) for window in (0, 1))
        return round((value - first) / (second - first))


class Reading(NamedTuple):
    """The files that a sample names, and each row's window, if its ids have the form `row_id`."""

    row_id: RowId
    files: set[str]
    windows: list[int]

    def agrees_with(self, other: "Reading") -> bool:
        return self.windows == other.windows and len(self.files) == len(other.files)


def settle(
    rows: Sequence[str], template: str, window_s: float, classes: Sequence[str], names: Collection[str]
) -> RowId:
    """How a sample's `rows` are written: by `template` if one is given, else by the only form that fits them.

    `classes` are those in the ids, if each has rows of its own. `names` are those of the test files, if any are there.
    """
    rows = sorted(rows)[:_ROWS_READ]
    found = _readings(rows, window_s, classes, names)
    forms = listing(reading.row_id.template for reading in found)
    about = f"The row ids of sample_submission.csv ({listing(rows[:3])})"
    if template:
        given = RowId(template, window_s).read(rows, classes)
        # Most templates can be made to fit: `{file}` does, if `_5` is taken for part of a name.
        rivals = [reading for reading in found if reading.row_id.is_timed or _FIELD.search(template)]
        if given and (not rivals or any(map(given.agrees_with, rivals))):
            return given.row_id
        hint = f" They have the form {forms}." if found else ""
        raise KitError(f"{about} are not those of row_id {template!r} with windows of {window_s:g} s.{hint}")
    if len(found) == 1:
        return found[0].row_id
    if (other_s := window_length(rows, window_s, classes)) != window_s:
        raise KitError(
            f"{about} are those of {other_s:g} s windows, but window_s is {window_s:g}. "
            f'Set edition={{"window_s": {other_s:g}}} in 05_ensemble and 07_package.'
        )
    raise KitError(
        f"{about} fit {f'several forms ({forms})' if found else 'no form that can be told from them'}. "
        'Give theirs in 05_ensemble and 07_package, as in edition={"row_id": "{file}_{start}"}.'
    )


def window_length(rows: Sequence[str], usual_s: float, classes: Sequence[str]) -> float:
    """The seconds of a window, by a sample's row ids. It is `usual_s` where they allow that, or do not tell."""
    rows = sorted(rows)[:_ROWS_READ]
    step = min(filter(None, map(_last_number, rows)), default=usual_s)
    in_ms = step / 1000 if len(rows) > 1 else usual_s  # a lone number may be a time of day
    lengths = [length for length in (usual_s, step, in_ms) if 0.5 <= length <= _LONGEST_WINDOW_S]
    return next((length for length in lengths if _readings(rows, length, classes, ())), usual_s)


def _readings(rows: Sequence[str], window_s: float, classes: Sequence[str], names: Collection[str]) -> list[Reading]:
    """The forms that fit best, of those by which the rows begin at a file's first window."""
    first = min(rows, key=_last_number, default="")
    for name in sorted(classes, key=len, reverse=True):
        if (marked := re.sub(rf"(.*[\W_]){re.escape(name)}(?![^\W_])", r"\1{class}", first)) != first:
            first = marked
            break
    forms = [RowId(template, window_s) for template in _templates(first, names)]
    distinct = {tuple(map(form.at, (0, 1, 1000))): form for form in reversed(forms)}
    found = [reading for form in distinct.values() if (reading := form.read(rows, classes)) and 0 in reading.windows]

    def merit(reading: Reading) -> tuple[int, int]:
        return len(reading.files.intersection(names)), -len(reading.files)

    best = max(map(merit, found), default=(0, 0))
    found = [reading for reading in found if merit(reading) == best]
    ending = re.search(rf"{_SUFFIX}([\W_]+\{{class\}})?$", first)
    whole = RowId("{file}" + (ending[0] if ending else ""), window_s).read(rows, classes)
    if not whole or best[0]:
        return found
    if merit(whole)[0] or (not found and _look_like_recordings(whole.files)):
        return [whole]
    # In soundscape_1, soundscape_2, the numbers may count files as well as windows.
    if any(not reading.row_id.is_timed and not min(reading.files)[-1].isdigit() for reading in found):
        return [*found, whole]
    return found


def _templates(row: str, names: Collection[str]) -> Iterator[str]:
    """Templates that may have written this row. The test files' `names` show where a name begins and ends."""
    shapes = [rf"()(.+?)({_GAP})", *(rf"(\D*)({re.escape(name)})(\D+)" for name in names if name in row)]
    for shape, fields in itertools.product(shapes, map(str.split, _WINDOW_FIELDS)):
        match = re.fullmatch(shape + r"(\D+)".join([f"({_NUMBER})"] * len(fields)) + r"(\D*)", row)
        if not match or (len(fields) == 1 and _CLOCK.search(row)):
            continue
        before, _, gap, *rest = match.groups()
        numbers = rest[::2]
        literals = rest[1::2]
        for formats in ([""] * len(fields), map(_format_of, numbers)):
            parts = [f"{{{field}{spec}}}{literal}" for field, spec, literal in zip(fields, formats, literals)]
            yield f"{before}{{file}}{gap}{''.join(parts)}"


def _format_of(number: str) -> str:
    whole, _, decimals = number.partition(".")
    width = f"0{len(number)}" if len(whole) > 1 else ""
    return f":{width}.{len(decimals)}f" if decimals else f":{width}"


def _last_number(row: str) -> float:
    return float(re.findall(_NUMBER, f"0_{row}")[-1])


def _look_like_recordings(names: Collection[str]) -> bool:
    """Whether names end in a recording's number or time of day, and are not one name with evenly spaced times."""
    if not all(re.fullmatch(r"(?!\d{1,3}\D).*\d{5}", name) for name in names):
        return False
    steps = {later - earlier for earlier, later in itertools.pairwise(sorted(map(_last_number, names)))}
    return len(steps) > 1 or len({name.rstrip("0123456789") for name in names}) > 1
