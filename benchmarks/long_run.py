"""Memory over ten million rows: python -m benchmarks.long_run. It writes about 2 GB, briefly."""

import asyncio
import tempfile
from pathlib import Path

import psutil

from benchmarks.processes import resident_mb
from steptally import EventStorage

_MILLIONS = 10
_BURST = 10_000
_CAP_BYTES = 16 << 20


async def main(directory: Path) -> None:
    process, peaks = psutil.Process(), []
    async with EventStorage(directory, max_pending_bytes=_CAP_BYTES, on_full="raise") as storage:
        for _ in range(_MILLIONS):
            peak_mb = 0.0
            for _ in range(1_000_000 // _BURST):
                for index in range(_BURST):
                    storage.log({"loss": 1 / (index + 1), "reward": 1.0, "action": index % 2})
                peak_mb = max(peak_mb, resident_mb(process))
                await storage.drain()
            peaks.append(f"{peak_mb:.0f}")
    with (directory / "history.json").open("rb") as lines:
        if sum(1 for _ in lines) != _MILLIONS * 1_000_000:
            raise SystemExit("Rows are missing.")
    print(f"Peak resident MB of all processes, in each million rows: {', '.join(peaks)}")


if __name__ == "__main__":
    Path("runs").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="runs") as scratch:
        asyncio.run(main(Path(scratch)))
