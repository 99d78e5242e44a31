"""From what a script gives `log` to a flat row of copies. A bad value costs only itself."""

import sys
from collections.abc import Mapping
from typing import Any

from steptally.core.records import Row
from steptally.integrations._lenient import Lenient, as_key, as_scalar
from steptally.integrations.wandb._media import Image, Media, is_figure
from steptally.integrations.wandb._server import Inert
from steptally.integrations.wandb._storage import WandbStorage
from steptally.integrations.wandb._table import Table
from steptally.layout import MAX_NESTING
from steptally.storage.tolerant import with_free_names
from steptally.storage.values import Items, as_text


def take_values(data: Row, storage: WandbStorage, step: int, lenient: Lenient) -> Row:
    """Tables and media are not part of the row: they are written at once, at `step`."""
    row = {}
    for key, value in with_free_names(_flat(data, "", (), lenient), as_key).items():
        if _is_number(value):
            row[key] = value
            continue
        with lenient.skipping(key):
            if not put_apart(key, value, storage, step, lenient):
                row[key], _ = lenient.copy(key, as_scalar(value))
    return row


def put_apart(key: str, value: Any, storage: WandbStorage, step: int, lenient: Lenient) -> bool:
    """Write a table, media or a list of media. Return False for any other value."""
    if "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame):
        value = Table(dataframe=value)
    if isinstance(value, Table):
        value._put(storage, key, step, lenient)  # noqa: SLF001
        return True
    items = value if isinstance(value, list | tuple) and value else [value]
    if not (isinstance(items[0], Media | Inert) or is_figure(items[0])):
        return False
    for index, item in enumerate(items):
        name = f"{key}/{index}" if items is value else key
        with lenient.skipping(name):
            if isinstance(media := Image(item) if is_figure(item) else item, Media):
                media._put(storage, name, step)  # noqa: SLF001
            elif not isinstance(item, Inert):
                raise TypeError("it is in a list of media")
    return True


def _flat(data: Mapping[Any, Any], prefix: str, outer: tuple[int, ...], lenient: Lenient) -> Items:
    items: Items = []
    for key in list(data):
        name = prefix + as_text(key)
        try:
            value = data[key]  # A config's entry may raise.
            if isinstance(value, Mapping) and id(value) not in outer and len(outer) < MAX_NESTING:
                items += _flat(value, f"{name}.", (*outer, id(value)), lenient)
            else:
                items.append((name, value))
        except Exception as error:
            lenient.skip(name, str(error))
    return items


def _is_number(value: Any) -> bool:
    """numpy's scalars keep their type, by which `log` knows the next one."""
    numpy = sys.modules.get("numpy")
    is_numpy = numpy and isinstance(value, numpy.floating | numpy.integer) and value.itemsize <= 8
    return type(value) is float or bool(is_numpy)
