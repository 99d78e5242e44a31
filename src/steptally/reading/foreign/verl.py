"""verl's file log, whose metrics are under `data`, and its rollouts, in a file for each step."""

import re

from steptally.formats.records import RawRows
from steptally.schema.layout import RESERVED_KEYS, Row

_STEP, _DATA = "step", "data"
_RENAMED = {key: f"{key}_" for key in (_STEP, *RESERVED_KEYS)}
STEP_FILE_NAME = re.compile(r"[0-9]{1,19}\.jsonl")


class Unwrapper:
    """Lifts the metrics out of `data`, if the file's first row has only that and a step."""

    def __init__(self) -> None:
        self.is_verl: bool | None = None

    def unwrap(self, parsed: RawRows) -> RawRows:
        if self.is_verl is None and parsed.rows:
            first = parsed.rows[0]
            self.is_verl = first.keys() == {_STEP, _DATA} and isinstance(first[_DATA], dict)
        return parsed._replace(rows=list(map(_lift, parsed.rows))) if self.is_verl else parsed


def _lift(row: Row) -> Row:
    if isinstance(row.get(_DATA), dict):
        metrics = row.pop(_DATA)
        row |= {_RENAMED.get(key, key): value for key, value in metrics.items()}
    return row
