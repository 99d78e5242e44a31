"""What sets runs apart: the entries in which their configs differ."""

import json
import warnings
from collections.abc import Mapping
from typing import Any, Protocol

from steptally.errors import ReadError, SteptallyWarning
from steptally.formats.spelling import flatten
from steptally.reading import frames


class _Configured(Protocol):
    @property
    def config(self) -> dict[str, Any]: ...


def flat_config(run: _Configured) -> dict[str, Any]:
    """A config that cannot be read must not hide the run's metrics."""
    try:
        return flatten(run.config)
    except ReadError as error:
        warnings.warn(str(error), SteptallyWarning, stacklevel=2)
        return {}


def spell(setting: Any) -> str:
    """Settings are the same if they are spelled the same: NaN is NaN, and 1 is not True or 1.0."""
    return json.dumps(setting, ensure_ascii=False, sort_keys=True)


def config_differences(configs: Mapping[Any, dict[str, Any]]) -> dict[str, dict[Any, Any]]:
    """For each entry that is not the same in all configs: its value in those that have it."""
    differences = {}
    for key in dict.fromkeys(key for config in configs.values() for key in config):
        values = {name: config[key] for name, config in configs.items() if key in config}
        if len(values) < len(configs) or len(set(map(spell, values.values()))) > 1:
            differences[key] = values
    return differences


def told_apart(settings: list[Any]) -> list[Any]:
    """Give the settings one type, but never make two of them equal: they would form one group."""
    typed, _ = frames.with_one_type(settings)
    if len(set(map(spell, typed))) == len(set(map(spell, settings))):
        return typed
    return [None if setting is None else spell(setting) for setting in settings]
