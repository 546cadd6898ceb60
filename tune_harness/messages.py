"""Log messages and progress bars. They go to standard error, and their text is never interpreted as markup."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class _ConsoleHandler(logging.Handler):
    """Prints through `console`, so that a message appears above a live table and does not overwrite it."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(escape_control_characters(self.format(record)))


def get_logger(name: str) -> logging.Logger:
    """Return the logger of the module `name`.

    The first call gives the `tune_harness` logger a handler, so that messages show without any logging setup. A level
    or a handler that the program has set on that logger is kept.
    """
    package_logger = logging.getLogger("tune_harness")
    if not package_logger.handlers:
        package_logger.addHandler(_ConsoleHandler())
        package_logger.propagate = False
    if package_logger.level == logging.NOTSET:
        package_logger.setLevel(logging.INFO)
    return logging.getLogger(name)


def escape_control_characters(text: object) -> str:
    """Replace control characters with escape sequences, so that a file or class name cannot control the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


@contextmanager
def show_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar in a terminal, and log one line elsewhere. Yield the function that advances the bar."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    if not console.is_terminal:
        get_logger(__name__).info(f"{title} ({total:,})")
        yield lambda count: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(escape_control_characters(title), total=total)
        yield lambda count: bar.advance(task, count)
