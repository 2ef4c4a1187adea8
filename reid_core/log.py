"""Logging and progress bars. Library calls log to the logger `reid`, which commands display."""

import contextlib
import contextvars
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from reid_core.text import escape_control_characters

if TYPE_CHECKING:
    from rich.progress import Progress

_logger = logging.getLogger("reid")
_is_progress_suppressed = contextvars.ContextVar("is_progress_suppressed", default=False)


class _ConsoleHandler(logging.Handler):
    """Writes to standard error, so that results can be piped."""

    def __init__(self) -> None:
        from rich.console import Console

        super().__init__()
        # Without markup, a file named "[bold]x" is printed literally.
        self.console = Console(
            stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True
        )

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        self.console.print(record.getMessage(), style="yellow" if is_warning else None)


def show(level: int = logging.INFO) -> None:
    """Displays log messages and progress bars on standard error, as the commands do.

    Args:
        level: The lowest `logging` level to display.
    """
    _logger.handlers[:] = [_ConsoleHandler()]
    _logger.setLevel(level)
    _logger.propagate = False  # Orbax gives the root logger a handler, which would log twice.


def info(message: str) -> None:
    """Logs one line at INFO level, with control characters escaped."""
    _logger.info(escape_control_characters(message))


def warn(message: str) -> None:
    """Logs one line at WARNING level, which Python prints even if logging is not configured."""
    _logger.warning(escape_control_characters(message))


def log_metrics(heading: str, metrics: Mapping[str, float]) -> None:
    """Logs `heading` and the named `metrics` on one line, unless there are none."""
    if metrics:
        info(f"{heading}: " + ", ".join(f"{name} {value:,.4g}" for name, value in metrics.items()))


@contextlib.contextmanager
def open_progress_display(transient: bool = True) -> Iterator["Progress"]:
    """Opens a rich progress display, which is disabled until `show` is called.

    Args:
        transient: Whether to clear the bars at the end. If so, only terminals and notebooks
            display them.
    """
    from rich import progress as rich_progress

    consoles = (
        handler.console for handler in _logger.handlers if isinstance(handler, _ConsoleHandler)
    )
    console = next(consoles, None) if _logger.isEnabledFor(logging.INFO) else None
    is_interactive = console is not None and (console.is_terminal or console.is_jupyter)
    with rich_progress.Progress(
        rich_progress.TextColumn("{task.description}"),
        rich_progress.BarColumn(),
        rich_progress.MofNCompleteColumn(),
        rich_progress.TimeRemainingColumn(),
        console=console,
        transient=transient,
        refresh_per_second=2,
        disable=console is None
        or (transient and not is_interactive)
        or _is_progress_suppressed.get(),
    ) as display:
        yield display


@contextlib.contextmanager
def suppress_progress() -> Iterator[None]:
    """Disables new progress bars, for the substeps of a job that has its own bar."""
    token = _is_progress_suppressed.set(True)
    try:
        yield
    finally:
        _is_progress_suppressed.reset(token)


def track_progress[Item](items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """Yields `items` while a progress bar labelled `description` counts up to `total`."""
    with open_progress_display() as display:
        yield from display.track(items, total, description=description)
