"""Several runs at once: finding them, what sets them apart, and one table of them all."""

import json
import warnings
from collections import UserList
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from steptally.errors import ReadError, SteptallyWarning
from steptally.formats.spelling import flatten
from steptally.reading import frames
from steptally.reading.run import Run, StrPath, open_run
from steptally.reading.search import find_runs
from steptally.schema.paths import user_path

if TYPE_CHECKING:
    from steptally.reading.columns import Table

_RUN = "run"


class Runs(UserList[Run], frames.Tabular):
    """A sequence of runs. Get one from `open_runs`.

    Its table is each run's, one below the other. `run` holds the run's path, and `config/...`
    each config entry that differs between the runs.
    """

    def _table(self, request: frames.Request) -> "Table":
        from steptally.reading.columns import stack  # It loads numpy.

        configs = {index: flat_config(run) for index, run in enumerate(self)}
        settings = {
            f"config/{key}": _told_apart([values.get(index) for index in configs])
            for key, values in config_differences(configs).items()
        }
        tables = [run._table(request) for run in self]
        for index, (run, table) in enumerate(zip(self, tables, strict=True)):
            labels = {name: table.constant(values[index]) for name, values in settings.items()}
            # Ray Tune logs its config in each row, where a schedule may change it: that one stays.
            logged = {f"{_RUN}_" if key == _RUN else key: c for key, c in table.columns.items()}
            table.columns = {_RUN: table.constant(str(run.path)), **labels, **logged}
        return stack(tables, labels=(_RUN, *settings))


def open_runs(path: StrPath, step_key: str | None = None) -> Runs:
    """Open every run at or below `path`, in the order of their names.

    Raise ReadError if there is none.
    """
    top = user_path(path)
    return Runs(open_run(found, step_key) for found in list(find_runs(top)) or [top])


def flat_config(run: Run) -> dict[str, Any]:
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


def _told_apart(settings: list[Any]) -> list[Any]:
    """Give the settings one type, but never make two of them equal: they would form one group."""
    typed = frames.with_one_type(settings)
    if len(set(map(spell, typed))) == len(set(map(spell, settings))):
        return typed
    return [None if setting is None else spell(setting) for setting in settings]
