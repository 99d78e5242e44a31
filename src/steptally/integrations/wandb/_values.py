"""From what a script gives `log` to a flat row of copies. A bad value costs only itself."""

import sys
from typing import Any

from steptally.integrations._lenient import Lenient, as_scalar
from steptally.integrations.wandb._media import as_media
from steptally.integrations.wandb._table import Table
from steptally.schema.layout import Row
from steptally.storage.hosted import HostedStorage


def take_values(data: Row, storage: HostedStorage, step: int, lenient: Lenient) -> Row:
    """Tables and media are not part of the row: they are written apart, at `step`."""
    row = {}
    for key, value in lenient.flat(data, ".").items():
        if _is_number(value):
            row[key] = value
            continue
        with lenient.skipping(key):
            if (more := put_apart(key, value, storage, step, lenient)) is None:
                row[key], _ = lenient.copy(key, as_scalar(value))
            else:
                row |= take_values(more, storage, step, lenient)
    return row


def put_apart(
    key: str, value: Any, storage: HostedStorage, step: int, lenient: Lenient
) -> Row | None:
    """Write a table or a medium, and return what else it brings; or None for any other value."""
    if "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame):
        value = Table(dataframe=value)
    if isinstance(value, Table):
        value._put(storage, key, step, lenient)  # noqa: SLF001
        return {}
    if media := as_media(value):
        storage.put_media(key, media.recipe(), step)
        return media.extras_under(key)
    is_list = isinstance(value, list | tuple) and value
    if is_list and (isinstance(value[0], Table) or as_media(value[0])):
        return {f"{key}/{index}": item for index, item in enumerate(value)}
    return None


def _is_number(value: Any) -> bool:
    """numpy's scalars keep their type, by which `log` knows the next one."""
    numpy = sys.modules.get("numpy")
    is_numpy = numpy and isinstance(value, numpy.floating | numpy.integer) and value.itemsize <= 8
    return type(value) is float or bool(is_numpy)
