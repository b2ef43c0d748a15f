"""Progress reporting through `logging`, with a record at the start and end of each step."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.status import Status
from rich.text import Text

PACKAGE_LOGGER = logging.getLogger("recsys_spark")

logger = logging.getLogger(__name__)


@contextmanager
def log_step(name: str) -> Iterator[None]:
    """Log the start and end of a step. Both records have `step`; the second also has `seconds`."""
    start_time = time.perf_counter()
    logger.debug("%s started", name, extra={"step": name})
    yield
    seconds = time.perf_counter() - start_time
    logger.info("%-26s%7.1f s", name, seconds, extra={"step": name, "seconds": seconds})


def create_console() -> Console:
    """Create a console with markup disabled, so that user-supplied text is printed verbatim."""
    return Console(markup=False, highlight=False, emoji=False)


class ConsoleHandler(logging.Handler):
    """Shows a spinner during a step and its duration afterwards, and indents other records."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console, self._status = console, Status("", console=console)

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "step"):
            self._console.print(f"  {record.getMessage()}", soft_wrap=True)
        elif hasattr(record, "seconds"):
            self._status.stop()
            self._console.print(record.getMessage(), soft_wrap=True)
        else:
            self._status.update(Text(record.step))
            self._status.start()

    def close(self) -> None:
        self._status.stop()
        super().close()


@contextmanager
def use_log_handler(handler: logging.Handler) -> Iterator[None]:
    """Send the package's log records only to `handler`, and close it on exit."""
    level, propagate = PACKAGE_LOGGER.level, PACKAGE_LOGGER.propagate
    PACKAGE_LOGGER.addHandler(handler)
    PACKAGE_LOGGER.setLevel(logging.DEBUG)
    PACKAGE_LOGGER.propagate = False
    try:
        yield
    finally:
        PACKAGE_LOGGER.removeHandler(handler)
        PACKAGE_LOGGER.setLevel(level)
        PACKAGE_LOGGER.propagate = propagate
        handler.close()
