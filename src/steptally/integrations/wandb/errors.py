"""wandb's errors, and the calls that raise one because they need wandb's server."""

from collections.abc import Callable
from typing import NoReturn

__all__ = ["CommError", "ConfigError", "Error", "UsageError"]

_SWEEPS = "Start each trial yourself, with wandb.init(config=...)."
_REGISTRY = "log_artifact() keeps an artifact in the run, where use_artifact() finds it."
# Each call that is refused, and what to do instead.
REFUSED = {
    "Api": "Read runs with steptally.open_runs(), and artifacts with run.use_artifact().",
    "Graph": "Log the model's description as text.",
    "JoinedTable": "Log each of the tables.",
    **dict.fromkeys(("agent", "controller", "sweep"), _SWEEPS),
    **dict.fromkeys(
        ("finish_artifact", "link_artifact", "link_model", "upsert_artifact"), _REGISTRY
    ),
}


class Error(Exception):
    """The base of them all."""


class UsageError(Error):
    """A call came at the wrong time, or with arguments that cannot be met."""


class ConfigError(Error):
    """An entry of the config would change."""


class CommError(Error):
    """What only the server could give, such as an artifact, is not here."""


def refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise UsageError(
            f"wandb's {name} needs wandb's server, and steptally has none. Nothing was done. "
            + REFUSED[name]
        )

    return refuse


def needless(*arguments: object, **options: object) -> bool:
    """Stand in for a call that only prepares for the server, such as `login`. Nothing is lost."""
    return True
