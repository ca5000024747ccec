"""What a parser, a framework or the user's own code raises becomes an error with a cause and a remedy."""

import contextlib
import re
from collections.abc import Callable, Iterator

from vaikit.errors import ModelError

# Python raises these where a file parses but makes no sense. Each reader adds the errors of its own libraries.
NONSENSE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def cause_of(error: BaseException) -> str:
    """Returns the error on one line, without the heading and the list of arguments that Keras puts around it."""
    text = re.split(r"(?i)(?:call )?arguments received", re.sub(r"\x1b\[\d+m", "", str(error)))[0]
    lines = filter(None, map(str.strip, text.split("\n")))
    causes = [line for line in lines if not line.startswith(("Exception encountered", "in user code", "File "))]
    return f"{type(error).__name__}: {' '.join(causes)[:400].rstrip('.')}"


def root_cause_of(error: BaseException) -> str:
    """PyTorch's exporter and onnx-ir wrap the cause in errors that say only which of their steps failed."""
    while error.__cause__ is not None:
        error = error.__cause__
    first = next(filter(None, map(str.strip, str(error).splitlines())), "")
    return f"{type(error).__name__}: {first[:300].rstrip('.')}"


@contextlib.contextmanager
def explained(
    what: str, remedy: str, errors: tuple[type[Exception], ...] = (Exception,), cause: Callable[..., str] = cause_of
) -> Iterator[None]:
    """Inside, any of `errors` becomes a ModelError that reads "what (cause). remedy". A ModelError stays as it is."""
    try:
        yield
    except ModelError:
        raise
    except errors as error:
        raise ModelError(f"{what} ({cause(error)}). {remedy}") from error
