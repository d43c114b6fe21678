"""What happens when a Parquet file of embeddings cannot be read, because an update replaced it or it is damaged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps

import pyarrow as pa

from arcray.core.errors import UserError
from arcray.core.progress import say
from arcray.core.storage import Location

_RESTARTS = 3


class GoneError(UserError):
    """A file of a set has gone since the set was opened."""


def check_present(file: Location) -> None:
    if not file.exists():
        raise GoneError(f"{file} has gone since its folder was opened, as it does after an update. Try again.")


@contextmanager
def reading(file: Location) -> Iterator[None]:
    """Turn a failure to read `file` into an error that says what to do."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        check_present(file)
        raise UserError(
            f"Cannot read {file}: {error}. If it is a damaged part, delete it and repeat the command that embedded it."
        ) from error


def restarting_after_updates[**P, T](job: Callable[P, T]) -> Callable[P, T]:
    """Decorate a job that opens embeddings, so that it starts again if an update takes their files away."""

    @wraps(job)
    def restarting(*args: P.args, **kwargs: P.kwargs) -> T:
        for _ in range(_RESTARTS):
            try:
                return job(*args, **kwargs)
            except GoneError:
                say("The embeddings were updated while they were being read. Starting again with the new ones.")
        return job(*args, **kwargs)

    return restarting
