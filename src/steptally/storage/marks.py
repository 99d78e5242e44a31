"""A mark: the small JSON value that `checkpoint()` returns and `resume=` takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from steptally.layout import FORMAT_VERSION

Mark = dict[str, Any]


class OwedRow(NamedTuple):
    """A row of `alog` that has its step. A mark that comes before it in the files holds it."""

    stream: str
    step: int
    time: float
    root_step: int
    values: dict[str, Any]


def pack_owed(rows: list[OwedRow]) -> str:
    """Not as JSON, which has no NaN."""
    import ormsgpack

    return ormsgpack.packb(list(map(tuple, rows)), default=lambda array: array.tolist()).hex()


def unpack_owed(mark: Mapping[str, Any] | None) -> list[OwedRow]:
    if mark is None or "owed" not in mark:
        return []
    import ormsgpack

    return [OwedRow(*row) for row in ormsgpack.unpackb(bytes.fromhex(mark["owed"]))]


def make_mark(
    run: str | None,
    counters: dict[str, int],
    totals: dict[str, dict[str, float]],
    places: Mapping[str, Any],
) -> Mark:
    """In `counters` and `totals`, "" stands for the root. `places` is the writer's part."""
    return {
        "steptally": FORMAT_VERSION,
        "run": run,
        "iter": counters[""],
        "streams": {name: step for name, step in counters.items() if name},
        "totals": {name: of_one for name, of_one in totals.items() if of_one},
        "files": {name: list(extent) for name, extent in places["files"].items()},
        "highest": dict(places.get("highest", {})),  # Where it is known, a resume reads no row.
        **({"owed": places["owed"]} if "owed" in places else {}),
    }


def check_mark(mark: Mapping[str, Any]) -> Mark:
    try:
        if mark["steptally"] > FORMAT_VERSION:
            raise ValueError("resume= is a mark from a newer steptally; upgrade to use it")
        steps = [mark["iter"], *mark["streams"].values()]
        steps += [step for step in mark.get("highest", {}).values() if step is not None]
        extents = list(mark["files"].values())
        totals = [total for of_one in mark["totals"].values() for total in of_one.values()]
        is_whole = (
            isinstance(mark["run"], str | None)
            and all(type(step) is int and abs(step) < 2**63 for step in steps)
            and all(
                len(e) in (3, 4) and all(type(n) is int and 0 <= n < 2**63 for n in e)
                for e in extents
            )
            and all(type(total) in (int, float) for total in totals)
            and _has_sound_rows(mark)
        )
    except (KeyError, TypeError, AttributeError):
        is_whole = False
    if not is_whole:
        raise ValueError("resume= must be a step, or a mark exactly as checkpoint() returned it")
    copied = {name: dict(of_one) for name, of_one in mark["totals"].items()}
    return make_mark(mark["run"], {**mark["streams"], "": mark["iter"]}, copied, mark)


def _has_sound_rows(mark: Mapping[str, Any]) -> bool:
    try:
        return all(
            list(map(type, row)) == [str, int, float, int, dict] for row in unpack_owed(mark)
        )
    except ValueError:
        return False
