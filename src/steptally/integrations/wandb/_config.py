"""wandb's config. It gives back the script's own objects; the run stores plain copies."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from steptally.integrations._lenient import as_config
from steptally.integrations.wandb._attributes import ItemsAsAttributes
from steptally.integrations.wandb.errors import ConfigError
from steptally.schema.layout import Row
from steptally.schema.paths import user_path
from steptally.storage.hosted import as_text, fields_of


class Config(ItemsAsAttributes, Mapping[str, Any]):
    def __init__(self, values: Row | None = None) -> None:
        self._values: Row = _copied(values or {})
        self._lent: dict[str, str] = {}  # The dicts and lists that were read, as text of that time.
        self._inherited: set[str] = set()  # From an earlier attempt, and so masked or made text.
        self._may_change = False
        self._store: Callable[[Row], None] = lambda changed: None
        self._before_next_row: Callable[[Callable[[], None]], None] = lambda task: None

    def __reduce__(self) -> Any:
        """Checkpoints and models hold configs. A copy belongs to no run."""
        return Config, (self.as_dict(),)

    def __repr__(self) -> str:
        return repr(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __getitem__(self, key: str) -> Any:
        # It stays a plain dict or list, as YAML and OmegaConf need, so a change is found later.
        if type(value := self._values[key]) in (dict, list):
            if key not in self._lent:
                self._lent[key] = as_text(value)
            self._before_next_row(self._store_inner_changes)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def as_dict(self) -> Row:
        return dict(_copied(self._values))

    def update(self, d: Any, allow_val_change: bool | None = None) -> None:
        """Add entries. Raise ConfigError, and add none, if one would change without leave."""
        new = entries_of(d)
        if not (self._may_change if allow_val_change is None else allow_val_change):
            for key in (new.keys() & self._values.keys()) - self._inherited:
                old, value = (as_config({key: side[key]}) for side in (self._values, new))
                if old != value and repr(old) != repr(value):  # NaN equals only as text.
                    raise ConfigError(
                        f"The config has {old!r:.200}, and was not changed to {value!r:.200}. "
                        "To change it, call config.update(..., allow_val_change=True)."
                    )
        self._store(as_config(new))
        self._values |= _copied(new)
        self._inherited -= new.keys()

    def setdefaults(self, d: Any) -> None:
        self.update({key: value for key, value in entries_of(d).items() if key not in self})

    def _store_inner_changes(self) -> None:
        for key, seen in list(self._lent.items()):
            if (now := as_text(self._values[key])) != seen:
                self._store(as_config({key: self._values[key]}))
                self._lent[key] = now

    def _bind(
        self,
        store: Callable[[Row], None],
        before_next_row: Callable[[Callable[[], None]], None],
        earlier: Row,
        *,
        may_change: bool,
    ) -> None:
        self._store, self._before_next_row, self._may_change = store, before_next_row, may_change
        self._inherited = earlier.keys() - self._values.keys()
        self._values = _copied(earlier) | self._values


def default_entries(paths: Iterable[str] | None) -> Row:
    """Return what wandb reads by itself: `config-defaults.yaml`, and then these files."""
    found = [*filter(os.path.isfile, ["config-defaults.yaml"]), *(paths or ())]
    return {key: value for path in found for key, value in entries_of(path).items()}


def entries_of(config: Any) -> Row:
    """Take anything that has fields, absl's flags, or the path of a YAML or JSON file."""
    if isinstance(config, str | os.PathLike):
        import yaml

        loaded = yaml.safe_load(user_path(config).read_bytes()) or {}
        loaded.pop("wandb_version", None)
        # wandb's own files put each entry under `value`, beside a `desc`.
        return {key: item["value"] if _is_described(item) else item for key, item in loaded.items()}
    flags = getattr(config, "FLAGS", config) if type(config) is type(os) else config
    if hasattr(type(flags), "flag_values_dict"):
        return dict(flags.flag_values_dict())
    return {} if config is None else dict(fields_of(config))


def _copied(value: Any, depth: int = 8) -> Any:
    """Copy dicts and lists, so that what the script later does to its own changes no config."""
    if depth and type(value) is dict:
        return {key: _copied(item, depth - 1) for key, item in value.items()}
    return [_copied(item, depth - 1) for item in value] if depth and type(value) is list else value


def _is_described(item: Any) -> bool:
    return isinstance(item, dict) and item.keys() - {"desc"} == {"value"}
