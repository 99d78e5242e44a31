"""A mapping that is kept as rows: each either sets some keys, or removes one."""

from collections.abc import Iterable

from steptally.formats.jsonl.sink import parse_line
from steptally.formats.spelling import restore_nonfinite
from steptally.schema.layout import Row


def replay(lines: Iterable[bytes]) -> Row:
    """Return the mapping that JSON lines of such rows leave. A damaged line is passed over."""
    values: Row = {}
    for line in lines:
        match restore_nonfinite(parse_line(line) or {}):
            case {"set": dict(changed)}:
                values |= changed
            case {"remove": str(key)}:
                values.pop(key, None)
    return values
