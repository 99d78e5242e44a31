"""A mark: the JSON value that `checkpoint()` returns and `resume=` takes."""

import zlib
from collections.abc import Mapping
from typing import Any

Mark = dict[str, Any]
PendingByStream = dict[str, dict[str, Any]]

_VERSION = 1
_NOT_A_MARK = "resume= must be a step, True, or a mark exactly as checkpoint() returned it"


def make_mark(state: Mapping[str, Any], places: Mapping[str, Any]) -> Mark:
    """Join the caller's `state` and the writer's `places`. The stream "" is the root."""
    return {
        "steptally": _VERSION,
        "run": state["run"],
        "shard": state["shard"],
        "iter": state["iter"],
        "streams": dict(state["streams"]),
        "ended": list(state["ended"]),  # The streams whose present step a `log` has ended.
        "totals": {name: dict(of_one) for name, of_one in state["totals"].items() if of_one},
        "has_gap": state["has_gap"],
        "pending": state["pending"],
        "files": {name: list(extent) for name, extent in places["files"].items()},
        "highest": dict(places.get("highest", {})),  # Where it is known, a resume reads no row.
    }


def next_step_of(mark: Mark) -> int:
    """Return the root's first step that no `log` had ended."""
    return int(mark["iter"]) + ("" in mark["ended"])


def check_mark(given: Mapping[str, Any]) -> Mark:
    """Return a copy, with every field that a mark has today."""
    try:
        if given["steptally"] > _VERSION:
            raise ValueError("resume= is a mark from a newer steptally; upgrade to use it")
    except (KeyError, TypeError):
        raise ValueError(_NOT_A_MARK) from None
    try:
        state = given if "ended" in given else _upgraded(given)
        is_sound = _is_sound(mark := make_mark(state, given))
    except (KeyError, TypeError, AttributeError, ValueError):
        is_sound = False
    if not is_sound:
        raise ValueError(_NOT_A_MARK)
    return mark


def check_mark_fits(mark: Mark, shard: str | None, directory: object) -> None:
    """Refuse another shard's mark: a new shard would take it, and count its totals again."""
    if mark["run"] is None:
        source = "a storage that wrote nothing"
    elif shard and mark["shard"] not in (None, shard):
        source = f"the shard {mark['shard']}" if mark["shard"] else "a run without shards"
    else:
        return
    raise ValueError(
        f"resume= is a mark of another run than {directory}: it is from {source}. Nothing was "
        "changed; give each shard its own mark, or resume by step."
    )


def pack_pending(pending: PendingByStream) -> str:
    """Return text for a mark. JSON has no NaN, so it is msgpack, which zlib gives a checksum."""
    if not pending:
        return ""
    import base64

    import ormsgpack

    packed = ormsgpack.packb(pending, default=lambda array: array.tolist())
    return base64.b64encode(zlib.compress(packed, 1)).decode()


def unpack_pending(mark: Mapping[str, Any] | None) -> PendingByStream:
    if mark is None or mark["pending"] == "":
        return {}
    import base64

    import ormsgpack

    try:
        return dict(ormsgpack.unpackb(zlib.decompress(base64.b64decode(mark["pending"]))))
    except zlib.error as error:
        raise ValueError(_NOT_A_MARK) from error


def _is_sound(mark: Mark) -> bool:
    steps = [mark["iter"], *mark["streams"].values()]
    steps += [step for step in mark["highest"].values() if step is not None]
    totals = [total for of_one in mark["totals"].values() for total in of_one.values()]
    unpack_pending(mark)
    return (
        isinstance(mark["run"], str | None)
        and all(isinstance(name, str) for name in mark["ended"])
        and all(type(step) is int and abs(step) < 2**63 for step in steps)
        and all(
            len(extent) in (3, 4) and all(type(n) is int and 0 <= n < 2**63 for n in extent)
            for extent in mark["files"].values()
        )
        and all(type(total) in (int, float) for total in totals)
    )


def _upgraded(mark: Mapping[str, Any]) -> Mark:
    """Read a mark that version 0.1 made. It may hold rows of `alog` that came after its place."""
    import ormsgpack

    pending: PendingByStream = {}
    for stream, *row in ormsgpack.unpackb(bytes.fromhex(mark.get("owed", "90"))):  # Or no rows.
        empty = {"sinks": ["jsonl"], "put": {}, "observed": {}, "counted": [], "rows": []}
        pending.setdefault(stream, empty)["rows"].append(row)
    has_ended_step = mark.get("highest", {}).get("") == mark["iter"]
    return {
        **mark,
        "shard": None,
        "ended": [""] if has_ended_step else [],
        "has_gap": False,
        "pending": pack_pending(pending),
    }
