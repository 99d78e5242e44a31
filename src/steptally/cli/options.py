"""The options that several commands share."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from steptally.analysis.groups import METHODS
from steptally.reading.addresses import path_to_read
from steptally.schema.mirror import is_url
from steptally.util import source


class _UserPath(click.Path):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        path = path_to_read(value)
        return path if source.is_mounted(path) else super().convert(path, param, ctx)


class _Output(_UserPath):
    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if is_url(value):
            self.fail("it must be a local path, not a URL.", param, ctx)
        return super().convert(value, param, ctx)


PATH = _UserPath(path_type=Path)
OUTPUT = _Output(path_type=Path)

step_key_option = click.option(
    "--step-key", metavar="KEY", help="The column to use as the step, if not the one found."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
stream_option = click.option("--stream", metavar="NAME", help="Read this stream of the run.")
last_run_option = click.option(
    "--last-run", is_flag=True, help="Drop the points that a restart went back over."
)
key_option = click.option(
    "--key",
    "-k",
    "patterns",
    metavar="KEY",
    multiple=True,
    help="A key, or a pattern such as 'eval/*'. May be repeated.",
)
log_option = click.option("--log", is_flag=True, help="Use a log scale for the values.")


def _check_weight(context: object, option: object, weight: float) -> float:
    if not 0 <= weight < 1:
        raise click.UsageError(f"--smooth must be from 0 to just under 1, not {weight:g}.")
    return weight


smooth_option = click.option(
    "--smooth",
    metavar="WEIGHT",
    default=0.0,
    callback=_check_weight,
    help="A moving average, from 0 (none) to just under 1. Try 0.9.",
)


all_option = click.option(
    "--all", "show_all", is_flag=True, help="Show each key of an aggregate or a histogram."
)
group_option = click.option(
    "--group-by",
    metavar="KEY",
    multiple=True,
    help="A config entry. Runs that agree in it count as seeds of one group. May be repeated.",
)
stat_option = click.option(
    "--stat", type=click.Choice(list(METHODS)), default="mean", help="A group's centre (mean)."
)


def require_grouping(*options: str) -> None:
    """Refuse options that would be ignored."""
    context = click.get_current_context()
    for option in () if context.params["group_by"] else options:
        if context.get_parameter_source(option) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"--{option.replace('_', '-')} needs --group-by.")
