"""Ten floats a row beside the other background loggers, and images beside tensorboardX."""

from benchmarks.harness import Bench
from benchmarks.pairs import Case, compare_calls, compare_rates
from benchmarks.peers import OPTIONAL, Aiofiles, QueueThread, TensorboardX
from benchmarks.results import Table
from benchmarks.workloads import IMAGES, WIDE

CALLS = Table.times_cheaper("A row's cost in the call, ns: times cheaper than another logger")
RATES = Table("Rows a second through the flush: multiple of another logger's", True)
PUT_IMAGE = Table.times_cheaper("`put_image`, ns: times cheaper than tensorboardX")

_CALLS = (
    *(Case(peer.name, peer=peer, pairs=8) for peer in OPTIONAL),
    *(Case(peer.name, peer=peer, slice_rows=100, pairs=6) for peer in (TensorboardX, Aiofiles)),
    Case(QueueThread.name, peer=QueueThread),
    Case(f"{QueueThread.name}, {WIDE.name}", WIDE, peer=QueueThread, slice_rows=100),
)
_RATES = (
    *(Case(peer.name, peer=peer, slice_rows=2000, pairs=3) for peer in OPTIONAL),
    Case(QueueThread.name, peer=QueueThread, slice_rows=20_000, pairs=3),
)
_IMAGES = Case(IMAGES.name, IMAGES, peer=TensorboardX, slice_rows=2, pairs=3)


async def run(bench: Bench) -> None:
    if not OPTIONAL:
        bench.results.omissions.append("trackio was left out: it is not installed.")
    for case in bench.interleave(_CALLS):
        await compare_calls(bench, case, CALLS)
    for case in bench.interleave(_RATES):
        await compare_rates(bench, case, RATES)
    for case in bench.interleave([_IMAGES]):
        await compare_calls(bench, case, PUT_IMAGE)
