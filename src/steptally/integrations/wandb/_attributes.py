"""`config.lr` is `config["lr"]`, and likewise for the summary."""

from typing import Any


class ItemsAsAttributes:
    """Names that start with `_` are the object's own."""

    def __getattr__(self: Any, name: str) -> Any:
        if name.startswith("_") or name not in self:
            raise AttributeError(f"the run's {type(self).__name__.lower()} has no {name!r}")
        return self[name]

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            self[name] = value
