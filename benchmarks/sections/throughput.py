"""Rows all the way to the files: the CPU and the rate, beside buffered orjson."""

from benchmarks import workloads
from benchmarks.contenders import SteptallyJsonl
from benchmarks.harness import Bench
from benchmarks.pairs import Case, compare_rates
from benchmarks.results import Table

CPU = Table("CPU of all processes for a row, ns: share of buffered orjson's")
RATES = Table("Rows a second through the flush: multiple of buffered orjson's", True)

THREE_FORMATS = Case("10 floats", slice_rows=50_000, pairs=6)
JSONL_ALONE = Case("JSONL alone", ours=SteptallyJsonl, slice_rows=50_000, pairs=4)
SMALL_FLOATS = Case(workloads.SMALL_FLOATS.name, workloads.SMALL_FLOATS, slice_rows=50_000, pairs=4)
_WIDE = Case(workloads.WIDE.name, workloads.WIDE, slice_rows=2000, pairs=3)
_SPARSE = Case(workloads.SPARSE.name, workloads.SPARSE, slice_rows=10_000, pairs=3)
# Keys are new only once in a trial. The CSV's last rewrite, at the close, is not timed.
_CHANGING = Case(
    workloads.CHANGING.name, workloads.CHANGING, slice_rows=20_000, warm_up_rows=2, pairs=1
)


async def run(bench: Bench) -> None:
    cases = THREE_FORMATS, SMALL_FLOATS, JSONL_ALONE, _WIDE, _SPARSE, *[_CHANGING] * 2
    for case in bench.interleave(cases):
        await compare_rates(bench, case, RATES, CPU)
