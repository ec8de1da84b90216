"""The one way from a species' name to a class."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence

BACKGROUND_NAMES = ("noise", "background", "other", "silence")  # BirdNET's non-event classes
# Latin accents, spaces and punctuation. A leading minus, a question mark and a decimal point change the meaning.
_ORNAMENT = re.compile(r"(?!^[-\N{EN DASH}]|\?|\.\d)(?=[\0-\u036f\u2000-\u206f])[\W_]")
_SUBSPECIES = re.compile(r"([^\W_]+[ _-][^\W_]+)[ _-](?:(?:ssp|subsp)\.?[ _-]?)?\(?[a-z]+\)?(?:_.*)?")
_DENIAL = re.compile(r"^[-\N{EN DASH}]|\?|(?<![^\W_])(no[nt]?|neg|negatives?|cf|x)(?![^\W_])", re.IGNORECASE)


def is_negative(folder: str) -> bool:
    """Whether a folder's name is BirdNET's `-Robin`, or `-Robin,-Wren`: it holds what is not that species."""
    return all(name.startswith(("-", "\N{EN DASH}")) for name in re.split(r",(?! )", folder))


def _key(name: str) -> str:
    return _ORNAMENT.sub("", unicodedata.normalize("NFKD", name).casefold().strip())


class ClassFinder:
    """Finds classes by code, scientific name or common name, in that order, in any case, accents and punctuation.

    `names` has the common and then the scientific name of each class, as far as they are known.
    """

    def __init__(self, names: Mapping[str, Sequence[str]]) -> None:
        self.classes = list(names)
        self._exact = set(names)
        self._codes, self._common, self._scientific = (defaultdict[str, list[str]](list) for _ in range(3))
        for code, others in names.items():
            for index, name in zip((self._codes, self._common, self._scientific), (code, *others)):
                index[_key(name)].append(code)

    def fitting(self, name: str) -> list[str]:
        """The classes that have this name. Several may share one."""
        if name in self._exact:
            return [name]
        key = _key(name)
        return (self._codes.get(key) or self._scientific.get(key) or self._common.get(key, [])) if key else []

    def find(self, name: str) -> str:
        """The one class of this name, or ""."""
        classes = self.fitting(name)
        return classes[0] if len(classes) == 1 else ""

    def spell(self, name: str) -> str:
        """The one class of this name, or the name as it is."""
        return self.find(name) or name

    def within(self, text: str) -> list[str]:
        """The classes in a label or a folder's name.

        It may be a subspecies, a list with commas, `code_song`, or BirdNET's `Genus species_Common Name`.
        """
        if code := self.find(text):
            return [code]
        if "," in text:
            parts = [part.strip() for part in text.split(",")]
        elif _DENIAL.search(text):
            return []
        elif (subspecies := _SUBSPECIES.fullmatch(text)) and len(self._scientific.get(_key(subspecies[1]), [])) == 1:
            return self._scientific[_key(subspecies[1])]
        elif "_" in text:
            # A later number is a count, though some codes are numbers too.
            parts = [part for place, part in enumerate(text.split("_")) if not (place and part.isdigit())]
        else:
            return []
        return list(dict.fromkeys(code for part in parts for code in self.within(part)))
