"""wandb's config. It gives back the script's own objects; the run stores plain copies."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from steptally.integrations._lenient import as_config
from steptally.integrations.wandb._history import History
from steptally.integrations.wandb.errors import ConfigError
from steptally.schema.layout import Row
from steptally.schema.paths import user_path
from steptally.storage.hosted import as_text, fields_of


class ItemsAsAttributes:
    """Makes `config.lr` mean `config["lr"]`. Names that start with `_` are the object's own."""

    def __getattr__(self: Any, name: str) -> Any:
        if name.startswith("_") or name not in self:
            raise AttributeError(f"the run's {type(self).__name__.lower()} has no {name!r}")
        return self[name]

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            self[name] = value


class Config(ItemsAsAttributes, Mapping[str, Any]):
    """With a `history`, each change is stored in that run. `earlier` is what the run had.

    A change inside one of its dicts or lists is stored at the next `log`. If the script kept that
    dict from before an earlier `log`, the change is stored by the run's end at the latest.
    """

    def __init__(
        self,
        values: Row | None = None,
        history: History | None = None,
        earlier: Row | None = None,
        *,
        may_change: bool = False,
    ) -> None:
        values, earlier = values or {}, earlier or {}
        self._values: Row = _copied({**earlier, **values})
        self._history, self._may_change = history, may_change
        self._lent: dict[str, str] = {}  # The dicts and lists that were read, as text of that time.
        self._inherited = earlier.keys() - values.keys()  # These are masked, or were made text.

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
        if type(value := self._values[key]) in (dict, list) and self._history:
            if key not in self._lent:
                self._lent[key] = as_text(value)
            self._history.add_check(self._store_inner_changes)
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
        self._store(new)
        self._values |= _copied(new)
        self._inherited -= new.keys()

    def setdefaults(self, d: Any) -> None:
        self.update({key: value for key, value in entries_of(d).items() if key not in self})

    def _store_inner_changes(self) -> None:
        for key, seen in list(self._lent.items()):
            if (now := as_text(self._values[key])) != seen:
                self._store({key: self._values[key]})
                self._lent[key] = now

    def _store(self, changed: Row) -> None:
        if self._history:
            self._history.shard.storage.update_config(as_config(changed))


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
