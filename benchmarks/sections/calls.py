"""What a call costs the caller, beside orjson."""

from benchmarks import workloads
from benchmarks.contenders import SteptallyBatch, SteptallyPuts, SteptallyScoped
from benchmarks.harness import Bench
from benchmarks.pairs import Case, compare_calls
from benchmarks.peers import OrjsonPerRow
from benchmarks.results import Table
from benchmarks.workloads import Workload

CALLS = Table.times_cheaper("A row's cost in the call, ns: times cheaper than buffered orjson")


def _logging(workload: Workload, slice_rows: int = Case.slice_rows) -> Case:
    return Case(workload.name, workload, slice_rows=slice_rows)


ONE_FLOAT = _logging(workloads.ONE_FLOAT_AT_HAND, 2000)
ONE_SCATTERED = Case("1 float, from 2,000 different dicts", workloads.ONE_FLOAT, slice_rows=2000)
TEN_FLOATS = _logging(workloads.TEN_FLOATS)
ONE_UNBUFFERED = Case(
    "1 float, unbuffered", workloads.ONE_FLOAT, peer=OrjsonPerRow, slice_rows=2000
)
TEN_UNBUFFERED = Case("10 floats, unbuffered", peer=OrjsonPerRow)
WIDE = _logging(workloads.WIDE, 100)
NUMPY_SCALARS = _logging(workloads.NUMPY_SCALARS)
NESTED = _logging(workloads.NESTED)
SCOPED = Case("scoped", ours=SteptallyScoped, peer_workload=workloads.PREFIXED)
SPARSE = _logging(workloads.SPARSE)
FORMATTED = _logging(workloads.FORMATTED)
WITH_TEXT = _logging(workloads.WITH_TEXT)
PUTS = Case("10 `put`s", ours=SteptallyPuts)
BATCH = Case("`log_batch` of 4,096 rows", ours=SteptallyBatch, slice_rows=4096, pairs=6)
# The backlog outgrows the pages that the warm-up touched, and the writer runs meanwhile.
SUSTAINED = Case("200,000 rows without a pause", slice_rows=200_000, warm_up_rows=1000, pairs=1)

_TRIALS = 3
_CASES = (
    *(ONE_FLOAT, TEN_FLOATS, ONE_UNBUFFERED, TEN_UNBUFFERED, WIDE, NUMPY_SCALARS, NESTED, SCOPED),
    *(SPARSE, FORMATTED, WITH_TEXT, PUTS, BATCH, ONE_SCATTERED, SUSTAINED),
)


async def run(bench: Bench) -> None:
    trials = _TRIALS if bench.scale == 1 else 1
    # A trial is over in a tenth of a second, so one spell of noise can cover all its pairs.
    for case in bench.interleave(_CASES * trials):
        await compare_calls(bench, case, CALLS)
