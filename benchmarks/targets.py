"""The targets. Each compares medians of one run, and is left out if its section did not run."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks import peers
from benchmarks.contenders import Nothing, Steptally, SteptallyJsonl, SteptallyPuts
from benchmarks.results import Results
from benchmarks.sections import actors, calls, flush, footprint, growth, loop, throughput
from benchmarks.workloads import IMAGES, NUMPY_SCALARS, SPARSE, TEN_FLOATS

_OURS = Steptally.name
_ABOUT_TEN = 12
_FLAT = 1.1


@dataclass(frozen=True)
class Verdict:
    what: str
    measured: float
    bound: float
    is_ceiling: bool = False
    unit: str = "x"

    @property
    def is_met(self) -> bool:
        return self.measured <= self.bound if self.is_ceiling else self.measured >= self.bound


def judge(results: Results) -> Iterator[Verdict]:
    for table, verdicts in (
        (calls.BURSTS, _calls),
        (loop.BUSY, _busy),
        (loop.STALLED, _stalled),
        (throughput.RATES, _throughput),
        (actors.ACTORS, _actors),
        (flush.FLUSH, _flush),
        (footprint.FOOTPRINT, _footprint),
        (growth.GROWTH, _growth),
    ):
        if table in results.tables:
            yield from verdicts(results)


def _calls(results: Results) -> Iterator[Verdict]:
    for call, ours, peer, workload, bound in (
        ("`log()`", Steptally, peers.OrjsonPerRow, TEN_FLOATS, 2.5),
        ("`log()` of numpy scalars", Steptally, peers.OrjsonPerRow, NUMPY_SCALARS, 2),
        ("`log()`", Steptally, peers.OrjsonBuffered, TEN_FLOATS, 1.3),
        ("`log()`", Steptally, peers.Json, TEN_FLOATS, 10),
        ("`log()`", Steptally, peers.Csv, TEN_FLOATS, 10),
        ("`log()`", Steptally, peers.TensorboardX, TEN_FLOATS, 150),
        ("Ten `put()`s and a `step()`", SteptallyPuts, peers.Json, TEN_FLOATS, 3),
        ("`put_image()`", Steptally, peers.TensorboardX, IMAGES, 20),
    ):
        costs = results.column(calls.BURSTS, workload.name)
        ratio = costs[peer.name] / costs[ours.name]
        yield Verdict(f"{call}: cheaper than {peer.name}", ratio, bound)


def _busy(results: Results) -> Iterator[Verdict]:
    p99, peer = results.column(loop.BUSY, loop.CALL_P99), peers.OrjsonPerRow.name
    yield Verdict(f"Beside a busy thread: p99 below {peer}", p99[peer] / p99[_OURS], 50)


def _stalled(results: Results) -> Iterator[Verdict]:
    lag = results.column(loop.STALLED, loop.WORST_LAG)
    excess_ms = lag[_OURS] - lag[Nothing.name]
    yield Verdict("Stalled disk: worst lag over no logging", excess_ms, 5, True, " ms")


def _throughput(results: Results) -> Iterator[Verdict]:
    rates, three = results.column(throughput.RATES, TEN_FLOATS.name), peers.ThreeFormats.name
    jsonl = rates[SteptallyJsonl.name] / rates[peers.Json.name]
    yield Verdict("Rows per second: JSONL alone over json", jsonl, 2.5)
    yield Verdict(f"Rows per second: over {three}", rates[_OURS] / rates[three], 50)
    sparse = results.median(throughput.RATES, _OURS, SPARSE.name)
    yield Verdict("Rows per second: sparse keys over dense", sparse / rates[_OURS], 1 / 3)
    gains = results.column(throughput.POOL, "ratio")
    yield Verdict("The pool over `workers=0`: images", gains[IMAGES.name], 1.4)
    worst = min(gains, key=gains.__getitem__)
    yield Verdict(f"The pool over `workers=0`: its worst work ({worst})", gains[worst], 0.9)


def _actors(results: Results) -> Iterator[Verdict]:
    speeds = results.column(actors.ACTORS, actors.SPEED)
    share = 100 * speeds[_OURS] / speeds[Nothing.name]
    yield Verdict("Actors that log every step: speed kept", share, 85, unit="%")


def _flush(results: Results) -> Iterator[Verdict]:
    times, peer = results.column(flush.FLUSH, "p50"), flush.AiofilesThreeFiles.name
    yield Verdict(f"Flush of one row: time over {peer}", times[_OURS] / times[peer], 5, True)


def _footprint(results: Results) -> Iterator[Verdict]:
    by_label = results.column(footprint.FOOTPRINT, "value")
    figures = {key: by_label[label] for key, label in footprint.LABELS.items()}
    first_open = figures["first_open_ms"] / figures["baseline_ms"]
    yield Verdict("First open: time over starting Python with its imports", first_open, 1.5, True)
    for key, bound in (
        ("numpy_imports", 0),
        ("later_processes", 0),
        ("idle_writer_mb", 50),
        ("idle_cpu_percent", 1),
    ):
        yield Verdict(footprint.LABELS[key], figures[key], bound, True, "")


def _growth(results: Results) -> Iterator[Verdict]:
    small, large = (results.column(growth.GROWTH, size) for size in (growth.SMALL, growth.LARGE))
    for what, row, bound in (
        ("rows: time", growth.ROWS, _ABOUT_TEN),
        ("keys: time", growth.KEYS, _ABOUT_TEN),
        ("open storages: time", growth.STORAGES, _ABOUT_TEN),
        ("rows: memory", growth.MEMORY, _FLAT),
    ):
        yield Verdict(f"Ten times the {what}", large[row] / small[row], bound, True)
