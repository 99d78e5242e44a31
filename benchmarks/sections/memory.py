"""Memory from one to ten million rows. Each run writes about 2 GB, and deletes it."""

from benchmarks.harness import Bench, run_probe
from benchmarks.results import Table

MEMORY = Table("Peak resident memory, MB")
FIRST, WHOLE = "in 1 million rows", "in 10 million rows"


async def run(bench: Bench) -> None:
    bench.results.notes[MEMORY] = (
        "Rows of three values, flushed every 10,000. With keys that never repeat, each row has one "
        "new key, and no CSV is written. The writer's figures include any workers."
    )
    for keys, label in (("fixed", "fixed keys"), ("new", "keys that never repeat")):
        tenths = run_probe(bench, "long_run", keys, bench.scaled(1_000_000))
        for side, peaks_mb in zip(("caller", "writer"), zip(*tenths, strict=True), strict=True):
            cells = {FIRST: peaks_mb[0], WHOLE: max(peaks_mb)}
            bench.results.add(MEMORY, f"{side}, {label}", cells)
