"""What a file's name tells: which recording it is, and where and when that was made."""

import re
import unicodedata
from datetime import UTC, datetime
from pathlib import PurePath, PurePosixPath

import numpy as np
import pandas as pd

from kitlib.files import audio

# A day and a time, as AudioMoth, Song Meter, Swift and Frontier Labs write them. `$` marks a clock set by GPS.
_DAY_AND_TIME = re.compile(
    r"""(?<!\d) (?P<day> (?:19|20)\d\d [-_.]? \d\d [-_.]? \d\d | \d{8} (?=[_$]) )
        [T_$\ -]? (?P<clock> \d\d [-_:.]? \d\d [-_:.]? \d\d ) (?:[_.]\d{3}|\.\d+)? (?!\d)""",
    re.VERBOSE,
)
_DAY_ALONE = re.compile(r"(?<=_)(?P<day>\d{8})(?P<clock>)$")  # BirdCLEF 2021
_SOUNDTRAP = re.compile(r"^(\d+)\.(\d{6})(\d{6})(?!\d)")  # serial number, yymmdd, hhmmss
_OLD_AUDIOMOTH = re.compile(r"[56][0-9A-F]{7}\.WAV")  # Unix time in hexadecimal
# The last word before the time, but for a Swift's version and a Song Meter's channels.
_SITE = re.compile(r"(?:(?P<swift>[^_]*[^\W\d_][^_]*)_V\d+|(?P<site>[^_]+?))(?:_0\+1|_[-_][01][-_])?[_ -]$")
_COORDINATES = re.compile(r"([-+]?\d{1,2}\.\d{3,})[ ,]*([-+]?\d{1,3}\.\d{3,})")
_OFFSET = re.compile(r"__|_\d+(\.\d+)?s?$")  # of a clip that was cut from the recording
_MONTHS = "january february march april may june july august september october november december"
_MONTH = "|".join(f"{name[:3]}(?:{name[3:]})?" for name in _MONTHS.split())
# Folders that sort one recorder's files, once their dates are taken out.
_NO_SITE = re.compile(
    rf"""data|audio|wav|recordings|audiomoth|to|\d\d[-_.]\d\d | \d{{0,2}}[-_\ ]?(?:{_MONTH})[-_\ ]?\d{{0,2}}
        | (?:sd|sd.?card|card|day|night|week|visit|round|trip|session|deployment)[-_\ ]?[a-z]?\d*""",
    re.IGNORECASE | re.VERBOSE,
)


def recording_id(file: object) -> str:
    """What a recording is known by, wherever it lies: its name without the suffix, with accents composed.

    Recorders that name files by the time alone all write the same names, so those of soundscapes keep their site.
    """
    path = _as_path(file)
    name = path.stem if audio.is_audio(path.name) else path.name
    below = PurePosixPath(below_soundscapes(path))
    if len(below.parts) == 1:
        return name
    stamp = _time_stamp(below)
    if stamp and not _site_before(stamp) and (site := _site_folder(below, stamp)):
        return f"{site}/{name}"
    return name


def soundscape_id(file: str) -> str:
    """The `recording_id` of a file that is named from its folder of soundscapes on, whatever that is called."""
    return recording_id(f"_soundscapes/{file}")


def below_soundscapes(file: object, *folders: str) -> str:
    """A file's name with its recorder's folders: those below `*_soundscapes`, or below one of `folders`."""
    parts = PurePath(str(file)).parts
    tops = [depth for depth, part in enumerate(parts[:-1]) if part.endswith("_soundscapes") or part in folders]
    return "/".join(parts[tops[-1] + 1 :]) if tops else parts[-1]


def parse_soundscape_name(file: str) -> tuple[str, str, float]:
    """(site, day, hour) of a file, named from its folder of soundscapes on. What is not told is "" or NaN.

    The site is the recorder's prefix. Where a name has only the time, it is its folder, or else its coordinates.
    """
    path = _as_path(file)
    stamp = _time_stamp(path)
    if not stamp:
        numbered = re.fullmatch(r"\d+_([A-Za-z]+)", path.stem)  # BirdCLEF 2021's test files
        return (numbered[1] if numbered else ""), "", np.nan
    site = _site_before(stamp) or _site_folder(path, stamp) or _coordinates_after(stamp)
    hour = float(stamp["clock"][:2] or "nan")
    return site, _digits(stamp["day"]).lstrip("0"), hour


def recorded_at(file: str) -> pd.Timestamp:
    """When a recording starts, by the recorder's clock. NaT unless its name gives both day and time."""
    stamp = _time_stamp(_as_path(file))
    if not stamp or not stamp["clock"] or _OFFSET.search(stamp.string, stamp.end()):
        return pd.NaT
    return pd.to_datetime(_digits(stamp["day"] + stamp["clock"]), format="%Y%m%d%H%M%S", errors="coerce")


def _as_path(file: object) -> PurePosixPath:
    return PurePosixPath(unicodedata.normalize("NFC", str(file)).replace("\\", "/"))


def _digits(text: str) -> str:
    return re.sub(r"\D", "", text)


def _time_stamp(path: PurePosixPath) -> re.Match[str] | None:
    stem = _SOUNDTRAP.sub(r"\1_20\2_\3", path.stem)
    if _OLD_AUDIOMOTH.fullmatch(path.name):
        stem = f"{datetime.fromtimestamp(int(stem, 16), UTC):%Y%m%d_%H%M%S}"
    return _DAY_AND_TIME.search(stem) or _DAY_ALONE.search(stem)


def _site_before(stamp: re.Match[str]) -> str:
    prefix = _SITE.search(stamp.string[: stamp.start()])
    return prefix["swift"] or prefix["site"] if prefix else ""


def _site_folder(path: PurePosixPath, stamp: re.Match[str]) -> str:
    """The nearest folder that is named for more than a date, a visit or a memory card."""
    year = int(stamp["day"][:4])
    years = f"(?:{year - 1}|{year}|{year + 1})"
    day_first = rf"\d\d?[-_.]?\d\d?[-_.]?{years}"
    year_first = rf"{years}(?:[-_./]?\d\d){{0,2}}(?:[T_]\d{{6}}(?:Z|[-+]\d{{4}})?)?"
    with_month = rf"\d{{0,2}}[-_ ]?(?i:{_MONTH})[-_ ]?\d{{0,2}}[-_, ]*{years}"
    short = rf"{year % 100:02}[01]\d[0-3]\d"
    dates = "|".join([with_month, year_first, day_first, short])
    undated = re.sub(rf"(?<![^\W_])(?:{dates})(?![^\W_])", "", path.parent.as_posix())
    folders = [folder.strip(" ._-") for folder in undated.split("/")]
    return next((folder for folder in reversed(folders) if folder and not _NO_SITE.fullmatch(folder)), "")


def _coordinates_after(stamp: re.Match[str]) -> str:
    """To about a kilometre, since a GPS fix wanders."""
    place = _COORDINATES.search(re.sub(r"\d{8}T[\d.]+([-+]\d{4})?", "", stamp.string[stamp.end() :]))
    return f"{float(place[1]):+.2f}{float(place[2]):+.2f}" if place else ""
