"""Names an xmodel's operators and tensors. AMD's tools print them, match them and make file names of them."""

import re
from collections.abc import Sequence

from vaikit.ir.names import UniqueNames

_LONGEST = 160


class Names(UniqueNames):
    """Hands out names that are safe and that no earlier one has taken."""

    def new(self, wanted: str) -> str:
        return self.claim(safe_name(wanted))

    def for_ports(self, wanted: Sequence[str]) -> list[str]:
        """Returns names of which none lies inside another, since the runtime finds a buffer by a part of its name."""
        names = [self.new(name) for name in wanted]
        # Safe names hold no bracket and start with no digit, so no other name can hold or lie inside the suffix.
        return [
            f"{name}({index})" if sum(name in other for other in names) > 1 else name
            for index, name in enumerate(names)
        ]


def without_suffix(port: str) -> str:
    """Returns the name from which `Names.for_ports` made this one."""
    return port.partition("(")[0]


def safe_name(wanted: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]", "_", wanted)[-_LONGEST:]
    return name if re.match(r"[A-Za-z_]", name) else f"t_{name}"
