"""What only makes sense with a server. Each name does nothing, and says so once."""

from collections.abc import Callable, Iterator
from typing import Any, Self

from steptally.notices import warn

RUN_CALLS = frozenset({
    "link_artifact", "link_model", "log_artifact", "log_code", "log_model", "mark_preempting",
    "restore", "save", "unwatch", "use_artifact", "use_model", "watch",
})  # fmt: skip
MODULE_CALLS = RUN_CALLS | {"agent", "login", "plot_table", "require", "setup", "sweep"}
CLASSES = frozenset({"Api", "Artifact", "Molecule", "Object3D", "Plotly"})
CHARTS = frozenset({
    "bar", "confusion_matrix", "histogram", "line", "line_series", "pr_curve", "roc_curve",
    "scatter",
})  # fmt: skip

_said: set[str] = set()


class Inert:
    """What such a call returns. A script can go on using it, as in `artifact.wait().name`."""

    def __getattr__(self, name: str) -> "Inert":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: object, **options: object) -> Self:
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass


def say_once(name: str) -> None:
    if name not in _said:
        _said.add(name)
        warn(f"wandb's {name} does nothing in steptally, which has no server. This is said once.")


def inert_call(name: str) -> Callable[..., Inert]:
    def call(*arguments: object, **options: object) -> Inert:
        say_once(name)
        return Inert()

    return call


def inert_class(name: str) -> type:
    return type(name, (Inert,), {"__init__": lambda *_, **__: say_once(name)})
