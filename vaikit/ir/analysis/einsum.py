"""An Einsum's equation is read here, for the readers, the constraints and the analysis of batches alike."""

import string
from collections.abc import Sequence


def matmul_equation(left: int, right: int) -> str:
    """Returns the equation of a MatMul of tensors of these ranks. A vector has no axis of rows or of columns."""
    rows, columns = "m" * (left > 1), "n" * (right > 1)
    return f"...{rows}k,...k{columns}->...{rows}{columns}"


def spelled_out(equation: str, ranks: Sequence[int], spare: str = string.digits) -> tuple[list[str], str]:
    """Returns a symbol for each axis of each operand, and of the result.

    The axes of an ellipsis take the `spare` symbols, counting from the right as broadcasting does.
    """
    given, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:  # The result then has the letters that appear once, in alphabetical order.
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    terms = given.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    terms = [term.replace("...", spare[:count][::-1]) for term, count in zip(terms, hidden, strict=True)]
    return terms, result.replace("...", spare[: max(hidden)][::-1])
