"""wandb's summary: each key's last value or statistics, unless another value was assigned since.

Assigned values are stored at once. The others follow from the rows, where readers find them too;
a run that ends well stores them, to spare readers that work.

So a resume reads the run's history once, and `open_run(...).summary` reads all of it for a run that
is live, was killed or has shards. In a running process, the summary catches up with the other
processes when one of them starts or ends.
"""

import os
import time
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from steptally.integrations._lenient import as_key, as_scalar
from steptally.integrations.wandb._config import ItemsAsAttributes
from steptally.integrations.wandb._history import History
from steptally.schema.digest import STATISTICS
from steptally.schema.layout import Row
from steptally.schema.wandb_record import SETTLED, SINCE
from steptally.storage.hosted import HostedStorage


class SummaryState:
    """Works out the summary's values from the rows and the assignments, and stores them."""

    def __init__(self, history: History) -> None:
        self._history, self._shard, self._lenient = history, history.shard, history.lenient
        self._metrics, self._digest = history.metrics, history.metrics.digest
        self._stored: Row = {}
        self._others_read: dict[Path, int] = {}  # What `Shard.others` gave at the last reading.
        self._started, self._maker = time.time(), os.getpid()

    def get(self, key: str) -> Any:
        self._catch_up()
        value = self._find(key := as_key(key))
        if type(value) in (dict, list):  # A change inside it is an assignment of the whole.
            value = _watched(value, lambda: self._assign(key, value))
            if key in self._stored and key not in self._digest.last:
                self._stored[key] = value
        return value

    def put(self, key: str, value: Any) -> None:
        _ = self._shard.storage  # It raises if the run is finished.
        with self._lenient.skipping(key := as_key(key)):
            if (more := self._history.put_apart(key, value, self._history.step)) is None:
                self._assign(key, self._lenient.copy(key, as_scalar(value))[0])
            else:
                for name, item in more.items():
                    self.put(name, item)

    def remove(self, key: str) -> None:
        self._catch_up()
        if (key := as_key(key)) not in self._stored and key not in self._digest.last:
            raise KeyError(key)
        self._assign(key, None)  # Another process may have the key, and this one not yet.
        del self._shard.storage.summary[key], self._stored[key]

    def as_dict(self) -> Row:
        self._catch_up()
        values = self._digest.over(self._stored)
        return {key: self._lenient.copy(key, as_scalar(value))[0] for key, value in values.items()}

    def resume(self, storage: HostedStorage, *, has_definitions: bool) -> int | None:
        """Return the run's highest step. Version 0.1 kept neither definitions nor assignments."""
        storage.note({SETTLED: False}, 0)
        unexplained = {} if has_definitions else dict(storage.summary)
        for key, value in list(unexplained.items()):
            if isinstance(value, dict) and value and value.keys() <= STATISTICS:
                self._digest.define(key, list(unexplained.pop(key)))
        highest = self._read()
        for key, value in unexplained.items():
            if repr(value) != repr(self._digest.last.get(key, value)):
                storage.note({SINCE + key: time.time()}, 0)
                self._digest.forget(key)
        return highest

    def settle(self, storage: HostedStorage) -> None:
        """Store what the rows give. With several processes, only a reader sees all of them."""
        if self._shard.others() or storage.settings.shard:
            return
        values = self.as_dict()
        for key in self._digest.last:
            with self._lenient.skipping(key), suppress(KeyError):
                if key in values:
                    storage.summary[key] = values[key]
                else:
                    del storage.summary[key]
        storage.note({SETTLED: True})

    def _find(self, key: str) -> Any:
        if key in self._digest.last:
            return as_scalar(self._digest.value_of(key))
        if key in self._stored:
            return self._stored[key]
        if key in ("_step", "_runtime", "_timestamp"):
            now = time.time()
            clocks = {"_step": self._history.last_step, "_runtime": now - self._started}
            return clocks.get(key, now)
        inner = [name for name in self._digest.over(self._stored) if name.startswith(f"{key}.")]
        if not inner:
            raise KeyError(key)
        parts = dict.fromkeys(name[len(key) + 1 :].split(".")[0] for name in inner)
        return {part: self._find(f"{key}.{part}") for part in parts}

    def _assign(self, key: str, value: Any) -> None:
        storage = self._shard.storage
        storage.iter = self._history.last_step  # The step by which this change is rewound.
        with self._lenient.skipping(key):
            since = time.time()
            storage.summary[key] = self._lenient.copy(key, value)[0]
            storage.note({SINCE + key: since})
            is_watched = isinstance(value, _Watched)
            self._stored[key] = value if is_watched else storage.summary[key]
            self._digest.forget(key)

    def _catch_up(self) -> None:
        """Read the files again if they have more.

        A fork keeps what it has inherited, which its parent may not have written yet.
        """
        follows_others = self._maker == os.getpid()
        if self._metrics.lacks_rows or (
            follows_others and self._shard.others() != self._others_read
        ):
            self._read()

    def _read(self) -> int | None:
        """Take it all from the files, and return the highest step there."""
        from steptally.reading import folders, layer_runs

        if self._shard.directory is None:
            return None
        self._shard.flush()
        self._metrics.lacks_rows, self._others_read = False, self._shard.others()
        writers = folders.writers_in(self._shard.directory)
        self._stored = layer_runs.stored_summary(writers)
        self._digest.clear()
        return layer_runs.digest_rows(writers, self._digest)


class Summary(ItemsAsAttributes, MutableMapping[str, Any]):
    """`run.summary`. It has no public methods but a mapping's, since those would hide keys."""

    def __init__(self, state: SummaryState) -> None:
        self._state = state

    def __reduce__(self) -> Any:
        return dict, (self._as_dict(),)

    def __repr__(self) -> str:
        return repr(self._as_dict())

    def __len__(self) -> int:
        return len(self._as_dict())

    def __iter__(self) -> Iterator[str]:
        return iter(self._as_dict())

    def __getitem__(self, key: str) -> Any:
        return self._state.get(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._state.put(key, value)

    def __delitem__(self, key: str) -> None:
        self._state.remove(key)

    def _as_dict(self) -> Row:
        """Scripts call this, as wandb's has it."""
        return self._state.as_dict()


def _watched(value: Any, changed: Callable[[], None]) -> Any:
    """Return a copy of nested dicts and lists that calls `changed` after each change inside it."""
    if type(value) not in (dict, list):
        return value
    return (_WatchedDict if type(value) is dict else _WatchedList)(value, changed)


class _Watched:
    """Makes `summary["best"]["acc"] = x` an assignment to the summary."""

    _plain: Any  # dict or list.

    def __init__(self, items: Any = (), changed: Callable[[], None] = lambda: None) -> None:
        self._plain.__init__(self, items)
        self._changed = changed
        self._watch_items()

    def __reduce__(self) -> Any:
        return self._plain, (self._plain(self),)

    def _watch_items(self: Any) -> None:
        for index, item in list(self.items() if self._plain is dict else enumerate(self)):
            self._plain.__setitem__(self, index, _watched(item, self._changed))


class _WatchedDict(_Watched, ItemsAsAttributes, dict[str, Any]):
    _plain = dict

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]


class _WatchedList(_Watched, list[Any]):
    _plain = list


def _reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    def change(self: _Watched, /, *arguments: Any, **options: Any) -> Any:
        result = method(self, *arguments, **options)
        self._watch_items()
        self._changed()
        return result

    return change


for _class, _names in {
    _WatchedDict: ("update", "popitem", "__ior__"),
    _WatchedList: ("append", "extend", "insert", "remove", "reverse", "sort", "__iadd__"),
}.items():
    for _name in (*_names, "__setitem__", "__delitem__", "pop", "clear"):
        setattr(_class, _name, _reporting(getattr(_class, _name)))
