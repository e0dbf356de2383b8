"""What the commands show on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

stderr = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[..., None]]:
    """Yields a function of the amount done, the total and perhaps a new description."""
    from rich.progress import Progress

    with Progress(console=stderr, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total, text=description: bar.update(task, completed=done, total=total, description=text)
