"""What adapters need to fit into a host, which is the tool that calls them."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self


@contextmanager
def needs(extra: str, requirement: str) -> Iterator[None]:
    """Wrap the imports of a tool, so that a missing one raises an error that names its `extra`."""
    try:
        yield
    except ImportError as error:
        raise ModuleNotFoundError(
            f"steptally.integrations.{extra} needs {requirement} ({error}). Install it with "
            f'`pip install "{requirement}"`, or `pip install ".[{extra}]"` in a steptally clone.',
            name=error.name,
        ) from error


class SharedByCopies:
    """Makes a deep copy of an adapter the adapter itself.

    Models hold their loggers, and are deep-copied for a target network or averaged weights. A
    second logger would close and reopen the run, or start another one beside it.
    """

    def __deepcopy__(self, memo: object) -> Self:
        return self


def calling_locals(kind: type, method: str) -> Mapping[str, Any]:
    """Return the variables of that kind of object's `method`, if it led to this call.

    Some hosts give their loggers no reference to themselves, but it is on the call stack.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), kind):
            return frame.f_locals
    return {}
