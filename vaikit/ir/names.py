"""Keeping names apart, and helping with mistyped ones."""

import difflib
from collections.abc import Iterable


class UniqueNames:
    """Hands out each name once, adding a number to repeats."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._repeats = dict.fromkeys(taken, 0)

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._repeats:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._repeats[name] = 0
        return name


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known names; or nothing."""
    candidates = list(dict.fromkeys(known))
    containing = [candidate for candidate in candidates if name and name.lower() in candidate.lower()]
    nearest = list(dict.fromkeys([*difflib.get_close_matches(name, candidates), *containing]))[:3]
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
