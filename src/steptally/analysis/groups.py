"""Sort runs into groups of seeds by their configs, and name runs by the settings that differ."""

import json
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from steptally.analysis.selection import QueryError, is_within
from steptally.formats.records import suggest
from steptally.reading.foreign.wandb_state import read_wandb_labels
from steptally.reading.reader import RunReader
from steptally.reading.settings import config_differences, flat_config, spell
from steptally.schema.wandb_record import read_record

Item = TypeVar("Item")

_MAX_NAME_CHARS = 60

METHODS = {
    "mean": "Mean over runs, with 95% interval (Student's t)",
    "iqm": "IQM over runs, with 95% interval (Yuen's t; below 8 runs also Student's t)",
    "median": "Median over runs, with 95% interval (sign test; below 6 runs also Student's t)",
}


class Group(NamedTuple):
    name: str
    # Without the entries that its runs lack.
    config: dict[str, Any]
    runs: list[RunReader]

    def own(self, by_run: Mapping[str, Item]) -> dict[str, Item]:
        """Return what belongs to its runs."""
        return {name: by_run[name] for run in self.runs if (name := str(run.path)) in by_run}


def group_runs(runs: list[RunReader], entries: Sequence[str]) -> tuple[list[Group], list[str]]:
    """Return the groups, and a note if their runs differ in more than seeds."""
    if not entries:
        return [], []
    configs = {run: _labels(run, entries) | flat_config(run) for run in runs}
    keys = list(dict.fromkeys(key for entry in entries for key in _keys_of(entry, configs)))
    groups: dict[str, Group] = {}
    for run in sorted(runs, key=lambda run: [_order(configs[run], key) for key in keys]):
        own = {key: configs[run][key] for key in keys if key in configs[run]}
        name = ", ".join(f"{k}={label_of(own[k])}" if k in own else f"{k} not set" for k in keys)
        groups.setdefault(name, Group(name, own, [])).runs.append(run)
    # What differs in every run is a name or a path. What some runs share is a setting.
    mixed = {
        key: None
        for group in groups.values()
        for key, values in config_differences({run: configs[run] for run in group.runs}).items()
        if "seed" not in key.lower() and len(set(map(spell, values.values()))) < len(group.runs)
    }
    notes = [f"runs of one group also differ in {', '.join(mixed)}."] if mixed else []
    return list(groups.values()), notes


def short_names(runs: list[RunReader], *, with_folders: bool = True) -> dict[str, str]:
    """Name each run by the fewest settings that tell the runs apart, or else by its folder."""
    paths = {str(run.path): run.path.absolute() for run in runs}
    top = Path(os.path.commonpath([path.parent for path in paths.values()]))
    folders = {name: str(path.relative_to(top)) for name, path in paths.items()}
    names = dict.fromkeys(paths, "")
    differences = config_differences({str(run.path): flat_config(run) for run in runs})
    # What differs in every run, such as an id, would make the true settings look needless.
    for key in sorted(differences, key=lambda key: len({*map(spell, differences[key].values())})):
        own = {run: f"{key}={label_of(value)}" for run, value in differences[key].items()}
        longer = {run: ", ".join(filter(None, [names[run], own.get(run)])) for run in names}
        fits = max(map(len, longer.values())) <= _MAX_NAME_CHARS
        if fits and len(set(longer.values())) > len(set(names.values())):
            names = longer
    if not with_folders:
        return names
    counts = Counter(names.values())
    return {
        run: name if name and counts[name] == 1 else f"{folders[run]}  {name}".strip()
        for run, name in names.items()
    }


def _labels(run: RunReader, entries: Sequence[str]) -> dict[str, Any]:
    """wandb and the wandb layer keep these beside the config."""
    wanted = [name for name in ("group", "job_type", "project", "name") if name in entries]
    files = run.wandb_files() if wanted else []
    record = read_wandb_labels(files) if files else read_record(run.path)
    return {name: record[name] for name in wanted if record.get(name) is not None}


def _keys_of(entry: str, configs: dict[RunReader, dict[str, Any]]) -> list[str]:
    """A mapping stands for those of its entries that differ."""
    known = list(dict.fromkeys(key for config in configs.values() for key in config))
    keys = [key for key in known if is_within(key, entry)]
    if not keys:
        raise QueryError(f"no run's config has {entry!r}. {suggest(entry, known)}")
    differences = config_differences(configs)
    return [key for key in keys if key in differences] or keys


def _order(config: dict[str, Any], key: str) -> tuple[bool, tuple[int, float, str]]:
    return key not in config, order_of(config.get(key))


def order_of(value: Any) -> tuple[int, float, str]:
    """A key for sorting values of any type: numbers first, and None last."""
    if isinstance(value, int | float) and value == value:
        return 0, value, spell(value)
    return 1 + (value is None), 0, repr(value) if type(value) is bytes else spell(value)


def group_of(value: Any) -> tuple[bool, Any]:
    """A key for grouping rows by a value from the index: NaN is NaN, and 1 is 1.0 but not True."""
    return type(value) is bool, math.nan if value != value else value


def label_of(setting: Any) -> str:
    """Text goes without quotes, unless it could then be taken for another value."""
    if isinstance(setting, str) and setting.strip() == setting != "" and "=" not in setting:
        try:
            json.loads(setting)
        except (ValueError, RecursionError):
            return setting
    return spell(setting)


def format_step(step: float) -> str:
    return f"{step:,.0f}" if step == int(step) else f"{step:.6g}"
