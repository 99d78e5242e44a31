"""A run's alerts, gathered from the places where each of its writers keeps them."""

from contextlib import suppress
from typing import Any

from steptally.formats.cursor import unreadable
from steptally.reading.config import change_lines
from steptally.reading.folders import Writers
from steptally.reading.status import read_record, run_directory
from steptally.schema.alerts import alerts_in, ending_alert
from steptally.schema.layout import ALERTS, ALERTS_STREAM
from steptally.util import source


def alerts_of(writers: Writers) -> list[dict[str, Any]]:
    found = []
    for shard, location in writers.items():
        if (directory := run_directory(location)) is None:
            continue
        alerts = list(alerts_in(change_lines(directory, ALERTS_STREAM)))
        try:
            with suppress(FileNotFoundError, NotADirectoryError):
                alerts += alerts_in(source.read_bytes(directory / ALERTS).split(b"\n"))
        except OSError as error:
            raise unreadable(directory / ALERTS, error) from error
        alerts += filter(None, map(ending_alert, read_record(location)[0]))
        found += [alert._asdict() | {"shard": shard} for alert in alerts]
    return sorted(found, key=lambda alert: alert["time"])
