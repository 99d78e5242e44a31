"""What `observe` and `timer` cost the caller. Each slice ends its step, and pays for that."""

import tempfile
import tracemalloc
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.harness import Bench
from benchmarks.pairs import Slice, take_turns
from benchmarks.peers import OrjsonBuffered
from benchmarks.results import Table
from benchmarks.workloads import TEN_FLOATS
from steptally import EventStorage

NUMBERS = Table.times_cheaper(
    "`observe` of a number, ns: times cheaper than an orjson row of 10 floats"
)
STEPS = Table("`observe` and the row that ends the step, ns: multiple of a mean logged with orjson")
ARRAYS = Table("`observe` of 4,096 values, ns: multiple of numpy's own sum, min and max")
TIMERS = Table("A traced `timer`, ns: multiple of an untraced one")
MEMORY = Table("Ten million values with quantiles in one step: peak memory")

ONE_FLOAT, FLOAT64, FLOAT32 = "one float", "float64", "float32"
AND_A_STEP, AND_A_LOG = "one float and a `step`", "three floats and a `log`"
MASKED = "float64, with a mask", "float32, with a mask"
DETAILED = (
    "float64, with std and quantiles",
    "float64, with a mask, std and quantiles",
    "float32, with a mask, std and quantiles",
)
IN_A_TASK, PEAK = "in an asyncio task", "MB"

_QUANTILES = (0.5, 0.99)
_PAIRS = 30


async def run(bench: Bench) -> None:
    for _ in range(bench.rounds):
        with tempfile.TemporaryDirectory(dir=bench.scratch) as directory:
            await _pairs(bench, Path(directory))
    values = np.random.default_rng(0).lognormal(sigma=3, size=bench.scaled(10**7))
    for name, parts in {
        "arrays of 4,096": np.array_split(values, -(-len(values) // 4096)),
        "one array": [values],
        "single floats, a million only": map(float, values[: len(values) // 10]),
    }.items():
        bench.results.add(MEMORY, name, {PEAK: _peak_mb(parts)})


async def _pairs(bench: Bench, directory: Path) -> None:
    async def flush() -> None:
        await storage.flush(durable=False)
        await traced.flush(durable=False)

    peer = OrjsonBuffered(directory, TEN_FLOATS)
    await peer.open()
    async with (
        EventStorage(directory / "plain") as storage,
        EventStorage(directory / "traced", trace=True) as traced,
    ):
        cases = [*_number_cases(storage, peer), *_step_cases(storage, peer), *_array_cases(storage)]
        cases.append((TIMERS, IN_A_TASK, partial(_time, traced), partial(_time, storage)))
        for table, name, ours, theirs in cases:
            pairs = await take_turns(ours, theirs, bench.scaled(_PAIRS), flush=flush)
            bench.results.add_pairs(table, name, pairs)
    await peer.close()


def _number_cases(
    storage: EventStorage, peer: OrjsonBuffered
) -> Iterator[tuple[Table, str, Slice[float], Slice[float]]]:
    def orjson() -> float:
        rows, log, start = TEN_FLOATS.make(500), peer.log, perf_counter()
        for row in rows:
            log(row)
        return (perf_counter() - start) / len(rows) * 1e9

    def observe(call: Callable[..., None], per_step: int, kind: type = float) -> float:
        values = list(map(kind, np.random.default_rng().random(per_step)))
        steps, start = min(4096 // per_step, 100), perf_counter()
        for _ in range(steps):
            for value in values:
                call("reward", value)
            storage.step()
        return (perf_counter() - start) / (steps * per_step) * 1e9

    with_quantiles = partial(storage.observe, quantiles=_QUANTILES)
    for name, ours in {
        ONE_FLOAT: partial(observe, storage.observe, 4096),
        "one np.float32": partial(observe, storage.observe, 4096, np.float32),
        "one float, in steps of 64": partial(observe, storage.observe, 64),
        "one float, with quantiles": partial(observe, with_quantiles, 4096),
    }.items():
        yield NUMBERS, name, ours, orjson


def _step_cases(
    storage: EventStorage, peer: OrjsonBuffered
) -> Iterator[tuple[Table, str, Slice[float], Slice[float]]]:
    """The peer keeps only a mean, with no extremes and no count."""

    def each(take_step: Callable[[float], None]) -> float:
        values, start = np.random.default_rng().random(200).tolist(), perf_counter()
        for value in values:
            take_step(value)
        return (perf_counter() - start) / len(values) * 1e9

    def one(value: float) -> None:
        storage.observe("reward", value)
        storage.step()

    def one_by_hand(value: float) -> None:
        seen["reward"].append(value)
        peer.log({key: sum(values) / len(values) for key, values in seen.items()})
        seen.clear()

    def three(value: float) -> None:
        storage.observe("reward", value)
        storage.observe("length", value)
        storage.observe("entropy", value)
        storage.log({"loss": value})

    def three_by_hand(value: float) -> None:
        seen["reward"].append(value)
        seen["length"].append(value)
        seen["entropy"].append(value)
        peer.log({key: sum(values) / len(values) for key, values in seen.items()} | {"loss": value})
        seen.clear()

    def counting(value: float) -> None:
        storage.count("frames")
        one(value)

    seen: defaultdict[str, list[float]] = defaultdict(list)
    yield STEPS, AND_A_STEP, partial(each, one), partial(each, one_by_hand)
    yield STEPS, AND_A_LOG, partial(each, three), partial(each, three_by_hand)
    yield STEPS, "with a `count` too", partial(each, counting), partial(each, one_by_hand)


def _array_cases(storage: EventStorage) -> Iterator[tuple[Table, str, Slice[float], Slice[float]]]:
    def each(call: Callable[[], object], per_step: int = 128) -> float:
        start = perf_counter()
        for _ in range(128 // per_step):
            for _ in range(per_step):
                call()
            storage.step()
        return (perf_counter() - start) / 128 * 1e9

    def reduce(values: np.ndarray) -> object:
        return values.sum(), values.min(), values.max()

    doubles = np.random.default_rng(0).random(4096)
    singles, masked = doubles.astype("f4"), {"weight": doubles > 0.5}
    detailed = {"std": True, "quantiles": _QUANTILES}
    for name, values, options in (
        (FLOAT64, doubles, {}),
        (FLOAT32, singles, {}),
        (MASKED[0], doubles, masked),
        (MASKED[1], singles, masked),
        (DETAILED[0], doubles, detailed),
        (DETAILED[1], doubles, masked | detailed),
        (DETAILED[2], singles, masked | detailed),
    ):
        ours = partial(storage.observe, "reward", values, **options)
        yield ARRAYS, name, partial(each, ours), partial(each, partial(reduce, values))
    ours = partial(storage.observe, "reward", doubles, **masked | detailed)
    theirs = partial(each, partial(reduce, doubles))
    yield ARRAYS, f"{DETAILED[1]}, alone in its step", partial(each, ours, 1), theirs


def _time(storage: EventStorage) -> float:
    start = perf_counter()
    for _ in range(500):
        with storage.timer("work"):
            pass
    storage.step()
    return (perf_counter() - start) / 500 * 1e9


def _peak_mb(values: Iterator[float] | list[np.ndarray]) -> float:
    """numpy reports its arrays to tracemalloc."""
    with EventStorage(None) as storage:
        tracemalloc.start()
        for value in values:
            storage.observe("latency", value, quantiles=_QUANTILES)
        storage.step()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return peak / 1e6
