"""Shortens the names of a model's layers so that they can still be told apart."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, pairwise

_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"
# A part is a scope with the separator after it. A scope too long to show whole is cut at its underscores.
_PART = re.compile(r"/?[^/.;]{0,24}(?:[/.;]|$)|[^/.;]{1,23}?_|.{24}", re.DOTALL)


def short_names(names: Iterable[str], longest: int) -> dict[str, str]:
    """Returns each name in at most `longest` characters. The parts that most other names share are left out first."""
    # TensorFlow Lite names a fused operator by listing its parts, often twice over, between semicolons.
    parts = {name: list(filter(None, _PART.findall(";".join(dict.fromkeys(name.split(";")))))) for name in names}
    prefixes = Counter(prefix for each in parts.values() for prefix in accumulate(each, initial=""))
    return {name: name if len(name) <= longest else _shortened(each, prefixes, longest) for name, each in parts.items()}


def _shortened(parts: list[str], prefixes: Counter[str], longest: int) -> str:
    # Of the names that start as this one does up to a part, this share goes on with the same part.
    shared = [prefixes[after] / prefixes[before] for before, after in pairwise(accumulate(parts, initial=""))]
    kept = list(parts)
    # The last part says what the layer does, so it always stays.
    for index in sorted(range(len(parts) - 1), key=lambda index: -shared[index]):
        if len(_joined(kept)) <= longest:
            break
        kept[index] = ""
    return _joined(kept)


def _joined(kept: list[str]) -> str:
    return "".join(part or _ELLIPSIS * bool(before) for before, part in pairwise([_ELLIPSIS, *kept]))
