"""Names the forms of instruction that AMD's simulator runs, but that AMD's compiler is not known to emit.

Silicon need not honour a field that its own compiler never varies. `vaikit probe` tries each form on a board, and
those that pass are unlocked on the target.
"""

from enum import Enum
from typing import Literal

Risk = Literal["low", "avoid", "unseen"]


class UnprovenForm(Enum):
    """The members are in order, safest first. Each one's value is its key in board.json.

    A form of low risk is emitted only where it saves time. Any other is emitted, and passes the verifier, only where
    it is unlocked.
    """

    risk: Risk
    description: str

    def __new__(cls, key: str, risk: Risk = "avoid", description: str = "") -> "UnprovenForm":
        form = object.__new__(cls)
        form._value_, form.risk, form.description = key, risk, description
        return form

    TOKEN_MASKS = "token_masks", "low", "a new combination of tokens on one instruction"
    FAR_DDR_STRIDE = "far_ddr_stride", "low", "pixels with gaps, over 624 bytes apart in DDR"
    WIDE_CONV_STRIDE = "wide_conv_stride", "low", "a CONV with a column stride above 3"
    ELEW_BANK_JUMP = "elew_bank_jump", "low", "an ELEW that skips banks"
    FAST_MAX_POOL = "fast_max_pool", "low", "a max pool with fewer taps than rows"
    MAX_POOL_ROW_OFFSET = "max_pool_row_offset", "low", "a max pool that starts within a bank's rows"
    WIDE_LOAD_PITCH = "wide_load_pitch", "avoid", "a LOAD with a bank pitch wider than its pixels"
    WIDE_SAVE_PITCH = "wide_save_pitch", "avoid", "a SAVE with a bank pitch wider than its pixels"
    WIDE_CONV_PITCH = "wide_conv_pitch", "avoid", "a CONV that reads with a bank pitch wider than its pixels"
    WIDE_ALU_PITCH = "wide_alu_pitch", "avoid", "an ALU with a bank pitch wider than its pixels"
    MIXED_ELEW_PITCH = "mixed_elew_pitch", "avoid", "an ELEW whose operands differ in pitch"
    MISC_HAZARD = "misc_hazard", "avoid", "an ALU and an ELEW that meet in a bank line within 32 cycles"
    REPEATED_LOAD = "repeated_load", "avoid", "two LOADs in a row to the same lines"
    COMPUTED_CONV_WEIGHTS = "computed_conv_weights", "unseen", "a CONV whose weights are not constants"
