"""Turning a missing tool into an error that says how to install it."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str, requirement: str) -> Iterator[None]:
    """Wrap the imports of the tool that `extra` installs."""
    try:
        yield
    except ImportError as error:
        raise ModuleNotFoundError(
            f"steptally.integrations.{extra} needs {requirement} ({error}). Install it with "
            f'`pip install "{requirement}"`, or `pip install ".[{extra}]"` in a steptally clone.',
            name=error.name,
        ) from error
