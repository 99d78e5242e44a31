"""A disk that stalls for a second: a real file system of our own, or else a simulation."""

import asyncio
import fcntl
import os
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.processes import descendants

IsOver = Callable[[], bool]

_IMAGE_BYTES = 256 << 20
_FIFREEZE, _FITHAW = 0xC0045877, 0xC0045878  # The two calls that fsfreeze(8) makes.

# In a process and session of its own, so that it thaws even if the benchmark hangs or is killed.
_FREEZER = f"""
import fcntl, sys, time
fcntl.ioctl(int(sys.argv[1]), {_FIFREEZE})
try:
    time.sleep(float(sys.argv[2]))
finally:
    fcntl.ioctl(int(sys.argv[1]), {_FITHAW})
"""


class FrozenDisk:
    description = "The stall was real: an ext4 image on a loop device, frozen as by `fsfreeze`."

    def __init__(self, directory: Path, descriptor: int) -> None:
        self.directory = directory
        self._descriptor = descriptor

    @asynccontextmanager
    async def stall(self, seconds: float) -> AsyncIterator[IsOver]:
        freezer = await asyncio.create_subprocess_exec(
            *(sys.executable, "-IS", "-c", _FREEZER, str(self._descriptor), str(seconds)),
            pass_fds=[self._descriptor],
            start_new_session=True,
        )
        try:
            yield lambda: freezer.returncode is not None
        finally:
            try:
                await freezer.wait()
            finally:
                with suppress(OSError):  # It is refused if the freezer has thawed it already.
                    fcntl.ioctl(self._descriptor, _FITHAW)
        if freezer.returncode:
            raise OSError(f"{self.directory} could not be frozen; use --simulate-stall")


class SimulatedDisk:
    description = (
        "The stall was simulated: the peers' files were swapped for full pipes, and steptally's "
        "writer and workers were stopped."
    )

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @asynccontextmanager
    async def stall(self, seconds: float) -> AsyncIterator[IsOver]:
        """Flush before leaving the block, or a late write could overtake those in a pipe."""
        end, children = time.monotonic() + seconds, descendants()
        with ExitStack() as stack:
            for file in psutil.Process().open_files():
                if Path(file.path).is_relative_to(self.directory.resolve()):
                    stack.enter_context(_blocked_until(end, file.fd))
            stack.callback(_for_each, children, psutil.Process.resume)
            _for_each(children, psutil.Process.suspend)
            waker = threading.Timer(seconds, _for_each, (children, psutil.Process.resume))
            waker.start()
            yield lambda: not waker.is_alive()


@contextmanager
def stallable_disk(scratch: Path, simulate: bool) -> Iterator[FrozenDisk | SimulatedDisk]:
    directory, image = scratch / "disk", scratch / "disk.img"
    directory.mkdir()
    if simulate or not _mount_new_image(image, directory):
        yield SimulatedDisk(directory)
        return
    with ExitStack() as stack:
        stack.callback(subprocess.run, ["umount", "--lazy", directory], check=True)
        descriptor = os.open(directory, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        # A freeze takes the whole file system under the descriptor: it must be ours.
        if os.fstat(descriptor).st_dev == scratch.stat().st_dev:
            raise OSError(f"{directory} is not the image that was just mounted")
        yield FrozenDisk(directory, descriptor)


def _mount_new_image(image: Path, directory: Path) -> bool:
    if sys.platform != "linux" or os.geteuid() != 0:
        return False
    with image.open("xb") as file:
        file.truncate(_IMAGE_BYTES)
    try:
        for command in (["mkfs.ext4", "-qF", image], ["mount", "-o", "loop", image, directory]):
            subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    return True


def _for_each(processes: list[psutil.Process], act: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            act(process)


@contextmanager
def _blocked_until(end: float, descriptor: int) -> Iterator[None]:
    """Put a full pipe in a file's place, and from `end` on copy what arrives to the file."""
    original, (reader, writer), filler_bytes = os.dup(descriptor), os.pipe(), 0
    os.set_blocking(writer, False)
    with suppress(BlockingIOError):
        while True:
            filler_bytes += os.write(writer, bytes(4096))
    os.set_blocking(writer, True)
    os.dup2(writer, descriptor, inheritable=False)
    os.close(writer)

    def copy() -> None:
        time.sleep(max(0, end - time.monotonic()))
        with open(reader, "rb") as pipe, open(original, "wb", closefd=False) as file:
            pipe.read(filler_bytes)
            while chunk := pipe.read1():
                file.write(chunk)

    copier = threading.Thread(target=copy, daemon=True)
    copier.start()
    try:
        yield
    finally:
        os.dup2(original, descriptor, inheritable=False)
        copier.join()
        os.close(original)
