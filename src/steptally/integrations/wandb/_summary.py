"""wandb's summary: each key's last value or statistics, unless another value was assigned since.

Assigned values reach the storage's summary at once. The others do when the run ends.
"""

from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from typing import Any

from steptally.core.records import Row
from steptally.integrations._lenient import Lenient, as_key, as_scalar
from steptally.integrations.wandb._attributes import ItemsAsAttributes
from steptally.integrations.wandb._history import History
from steptally.integrations.wandb._metrics import STATISTICS, Metrics
from steptally.integrations.wandb._storage import WandbStorage
from steptally.integrations.wandb._values import put_apart


class Summary(ItemsAsAttributes, MutableMapping[str, Any]):
    def __init__(
        self, storage: WandbStorage, history: History, metrics: Metrics, lenient: Lenient
    ) -> None:
        self._storage, self._history, self._metrics = storage, history, metrics
        self._lenient, self._stored = lenient, storage.summary
        # A resumed run. What its last attempt took from the rows would go stale in the files.
        for key in self._stored.keys() & metrics.last.keys():
            value = self._stored[key]
            is_statistics = isinstance(value, dict) and value.keys() <= STATISTICS
            if is_statistics or repr(value) == repr(metrics.last[key]):
                del self._stored[key]
            else:
                metrics.forget(key)

    def __repr__(self) -> str:
        return repr(self._as_dict())

    def __len__(self) -> int:
        return len(self._as_dict())

    def __iter__(self) -> Iterator[str]:
        return iter(self._as_dict())

    def __getitem__(self, key: str) -> Any:
        key = as_key(key)
        if key in self._metrics.last:
            return as_scalar(self._metrics.summarise(key))
        if key in self._stored:
            return self._stored[key]
        inner = [name for name in self._keys() if name.startswith(f"{key}.")]
        if not inner:
            raise KeyError(key)
        return {
            part: self[f"{key}.{part}"] for part in {n[len(key) + 1 :].split(".")[0] for n in inner}
        }

    def __setitem__(self, key: str, value: Any) -> None:
        key = as_key(key)
        self._history.catch_up(key)
        with self._lenient.skipping(key):
            if not put_apart(key, value, self._storage, self._history.step, self._lenient):
                self._stored[key], _ = self._lenient.copy(key, as_scalar(value))
                self._metrics.forget(key)

    def __delitem__(self, key: str) -> None:
        if (key := as_key(key)) not in self._keys():
            raise KeyError(key)
        self._metrics.forget(key)
        self._stored.pop(key, None)

    def _keys(self) -> list[str]:
        return [*self._stored, *self._metrics.last]

    def _as_dict(self) -> Row:
        """Scripts call this, as wandb's has it."""
        values = {}
        for key in self._keys():
            with suppress(KeyError):
                values[key] = self[key]
        return values

    def _store(self) -> None:
        values = self._as_dict()
        for key in filter(self._metrics.last.__contains__, values):
            with self._lenient.skipping(key):
                self._stored[key] = values[key]
