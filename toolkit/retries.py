"""Try again what a remote store may fail at for a while."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from toolkit.console import log
from toolkit.errors import TrainingError

T = TypeVar("T")


def retried(action: Callable[[], T], name: str, pauses: Sequence[float], final: type[Exception]) -> T:
    """`pauses` has the seconds before each retry. Every error but `final` is retried: each client has its own."""
    import tenacity  # Here, since it loads asyncio, which would slow every start of the `toolkit` command.

    def warn(state: tenacity.RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        log.warning("%s failed (%r). Trying again in %g s.", name, error, state.upcoming_sleep)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Exception) & tenacity.retry_if_not_exception_type(final),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, [*pauses, 0])),
        stop=tenacity.stop_after_attempt(len(pauses) + 1),
        before_sleep=warn,
    )
    try:
        return retrying(action)
    except tenacity.RetryError as failure:
        error = failure.last_attempt.exception()
        raise TrainingError(f"{name} failed {len(pauses) + 1} times in a row: {error!r}.") from None
