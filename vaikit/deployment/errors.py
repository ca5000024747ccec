"""The runner has errors of its own, since it imports nothing of vaikit."""

import contextlib
from collections.abc import Iterator

from vaikit import runner
from vaikit.errors import DataError, DeploymentError, VaikitError


@contextlib.contextmanager
def as_vaikit_errors() -> Iterator[None]:
    try:
        yield
    except runner.InputError as error:
        raise DataError(str(error)) from error
    except runner.RunError as error:
        if isinstance(error.__cause__, VaikitError):
            raise error.__cause__ from None
        raise DeploymentError(str(error)) from error
