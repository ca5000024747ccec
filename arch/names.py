"""One word can name a target: a board, a DPU name or a fingerprint."""

import difflib
import re

from vaikit.arch.boards import BOARDS
from vaikit.arch.target import FAMILY, NAMED_FINGERPRINTS, OTHER_FAMILIES, Target, isa0_error, other_family_error
from vaikit.errors import TargetError

_BOARD_ALIASES = {"ULTRA96V1": "ULTRA96", "ULTRA96V2": "ULTRA96", "ZUBOARD1CG": "ZUBOARD"}
_IMAGE_ALIASES = {"3.5": "3.0", "3": "3.0", "dpu-pynq": "pynq"}
_OTHER_BOARDS = {"VCK190": 6, "VCK5000": 5, "VEK280": 9, "V70": 9, "U50": 2, "U50LV": 2, "U55C": 2, "U280": 2}
_DPU_NAME = re.compile(rf"(?:{FAMILY}_ISA1_)?(B[0-9]+)(?:_([0-9A-F]{{15,16}}))?")


def target_from_name(text: str) -> Target | None:
    """Returns the target that a word names, or None if the word has no known form."""
    word = text.strip().upper()
    if re.fullmatch(r"0X[0-9A-F]{1,20}|[0-9A-F]{15,16}", word):
        return Target.from_fingerprint(int(word, 16))
    if re.fullmatch(r"[0-9]{17,20}", word):  # `xir` prints fingerprints in decimal
        return Target.from_fingerprint(int(word))
    if match := _DPU_NAME.fullmatch(word):
        return _from_dpu_name(word, *match.groups())
    _refuse_other_dpus(word)
    return _from_board(word)


def unknown_name_error(text: str) -> TargetError:
    known = {name.upper(): name for name in (*(board.spec for board in BOARDS), *NAMED_FINGERPRINTS)}
    close = [known[name] for name in difflib.get_close_matches(text[:80].strip().upper(), known)]
    suggestion = f" Did you mean {' or '.join(close)}?" if close else ""
    return TargetError(
        f"Unknown target {text[:200]!r}.{suggestion} Give a board (`vaikit targets` lists them), a DPU name, "
        "a fingerprint, an arch.json, or a file with the output of `xdputil query`."
    )


def _from_dpu_name(word: str, size: str, suffix: str | None) -> Target | None:
    fingerprint = int(suffix, 16) if suffix else NAMED_FINGERPRINTS.get(f"{FAMILY}_ISA1_{size}")
    if fingerprint is None:
        return None
    target = Target.from_fingerprint(fingerprint)
    if target.size != size:
        raise TargetError(f"{word} contradicts itself: its fingerprint is a {target.size}. Give the fingerprint alone.")
    return target


def _refuse_other_dpus(word: str) -> None:
    if word.startswith(f"{FAMILY}_ISA0") or word == "DPUV2":
        raise isa0_error(word)
    for code, (family, platform) in OTHER_FAMILIES.items():
        if word.split("_")[0] == family or _OTHER_BOARDS.get(word) == code:
            raise other_family_error(word, family, platform)


def _from_board(word: str) -> Target | None:
    name, _, image = word.partition(":")
    name = re.sub(r"[-_ ]", "", name)
    image = image.strip().lower()
    boards = [board for board in BOARDS if board.name.upper() == _BOARD_ALIASES.get(name, name)]
    if not boards:
        return None
    for board in boards:
        if not image or board.image == _IMAGE_ALIASES.get(image, image):
            return board.target
    choices = ", ".join(f"{board.name}:{board.image}" for board in boards)
    raise TargetError(f"{boards[0].name} has no known image {image!r}. Choose {choices}, or give the fingerprint.")
