"""Browse a part's rows a page at a time. Only the rows of the page are read from the log."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from steptally.analysis.media import Steps, files_in
from steptally.analysis.rows import Query, conditions_of, in_order, matching
from steptally.analysis.selection import QueryError
from steptally.analysis.summary import Fields
from steptally.reading import pooling
from steptally.reading.lookup import all_whole, whole
from steptally.reading.pooling import is_number
from steptally.reading.reader import RunReader
from steptally.reading.segments import shortened
from steptally.schema.layout import RESERVED_KEYS, STEP, TIME, Row
from steptally.util.masking.names import CREDENTIAL, level_of

PAGE_ROWS = 50

_MAX_GROUPED_ROWS = 100_000
_GIST_CHARS = 200
_MAX_VALUES = 40
_TEXT_KEYS = ("content", "parts", "value", "text")


def page_of(
    part: RunReader,
    query: Query,
    step: float | None,
    *,
    all_steps: bool = False,
    same: tuple[str, str] | None = None,
    start: int = 0,
) -> Fields:
    """`same` is a key and the tag of a value, such as a prompt. Without `step`, take the last."""
    steps, notes, total = Steps(part), list[str](), 0
    place = steps.around(step)
    if same:
        query, all_steps = replace(query, group_by=[steps.clock]), True
    within = None if all_steps else (steps.clock, place["step"], place["step"])
    needed = replace(query, group_by=[*query.group_by, *(same or ())[:1]])
    found = matching(part, needed, conditions_of(part, needed, may_scan=False), within)
    if same:
        found = (stub for stub in found if _tag(stub.get(same[0])) == same[1])
    # In the order of the log, a page needs none of the rows after it.
    is_lazy = all_steps and not (query.sort or query.group_by)
    most = _MAX_GROUPED_ROWS if query.group_by else start + PAGE_ROWS if is_lazy else None

    def counted(stubs: Iterable[Row]) -> Iterator[Row]:
        nonlocal total
        for total, stub in enumerate(stubs, 1):  # noqa: B007
            yield stub

    limit = None if query.group_by else start + PAGE_ROWS
    ordered = in_order(
        counted(islice(found, most and most + 1)), replace(query, limit=limit), notes
    )
    is_counted = most is None or total <= most
    if query.group_by and not is_counted:
        raise QueryError(f"over {most:,} rows would be grouped. Choose a step, or filter them.")
    if same:
        ordered.sort(key=itemgetter(steps.clock))
    groups = _groups(ordered, query) if query.group_by else {}
    rows = [
        preview_of(row) | {"step": row.get(steps.clock), "group": groups.get(_group(row, query))}
        for row in all_whole(ordered[start : start + PAGE_ROWS])
    ]
    return {"place": place, "rows": rows, "total": total if is_counted else None, "notes": notes}


def row_of(part: RunReader, row_id: str) -> Fields:
    """Return the whole row that a page listed under that id, and the tag of each of its values."""
    step, time, tag = [*row_id.split("_"), "", ""][:3]
    stubs = part.stubs([], (STEP, float(step), float(step)))
    for row in map(whole, (stub for stub in stubs if _tag(stub.get(TIME)) == time)):
        if _tag(row) == tag:
            tags = {key: _tag(value) for key, value in row.items()}
            return {"row": row, "tags": tags, "files": files_in(part, row)}
    raise QueryError("that row is no longer in the run; a resume may have rewound it.")


def _tag(value: Any) -> str:
    """A short name for a value, which is the same for a long one and for its digest."""
    digest: bytes = shortened([shortened(value)])
    return digest.hex()


def _group(row: Row, query: Query) -> str:
    return _tag([shortened(row.get(key)) for key in query.group_by])


def _groups(ordered: list[Row], query: Query) -> dict[str, Fields]:
    """Return each group's size, and its mean of the key that the rows are sorted by."""
    found = {}
    for tag, own in groupby(ordered, lambda row: _group(row, query)):
        values = [row.get(query.sort or "") for row in own]
        numbers = list(filter(is_number, values))
        mean = pooling.mean(numbers) if numbers else None
        found[tag] = {"tag": tag, "count": len(values), "mean": mean}
    return found


def preview_of(row: Row) -> Fields:
    short = [k for k, v in row.items() if k not in RESERVED_KEYS and shortened(v) is v]
    values = {key: row[key] for key in short[:_MAX_VALUES]}
    said = [row[key] for key in row if level_of(key) < CREDENTIAL and not key.endswith("/caption")]
    texts = [text for value in said for text in _texts(value) if " " in text.strip()]
    gists = [text[:_GIST_CHARS] for text in dict.fromkeys([*texts[:1], *texts[-1:]])]
    row_id = f"{row[STEP]}_{_tag(row.get(TIME))}_{_tag(row)}"
    return {"id": row_id, "values": values, "gists": gists}


def _texts(value: Any) -> Iterator[str]:
    """Yield a text, or what was said in a chat after its system prompt."""
    if isinstance(value, str):
        yield value
    for item in value if isinstance(value, list) else ():
        if not isinstance(item, dict):
            return
        if item.get("role") != "system":
            yield from (text for key in _TEXT_KEYS for text in _texts(item.get(key)))
