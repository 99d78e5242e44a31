"""The other ways to log, each in its fastest ordinary form, and with one method call a row."""

import asyncio
import queue
import threading
from concurrent.futures import Future
from time import time
from typing import Any

import aiofiles
import orjson
from orjson import dumps
from tensorboardX import SummaryWriter
from tensorboardX.record_writer import RecordWriter

from benchmarks.contenders import Contender
from benchmarks.trackio_peer import IS_INSTALLED, Trackio
from benchmarks.workloads import Row

LINE = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE

# tensorboardX fsyncs at every flush. No other contender is timed doing that, so it is let off.
RecordWriter.flush = lambda self: self._writer.flush()


class FilePeer(Contender):
    buffering = -1

    async def open(self) -> None:
        self.file = (self.directory / "history.json").open("wb", self.buffering)

    async def flush(self) -> None:
        self.file.flush()

    async def close(self) -> None:
        self.file.close()


class OrjsonBuffered(FilePeer):
    name = "orjson, buffered"

    def log(self, row: Row) -> None:
        self.file.write(dumps({"iter": self.step, "_time": time(), **row}, option=LINE))
        self.step += 1


class OrjsonPerRow(OrjsonBuffered):
    name = "orjson, write per row"
    buffering = 0


class ToThread(FilePeer):
    """The floor for a flush that does not block the loop: one thread hop, and one write."""

    name = "asyncio.to_thread"
    is_awaited = True
    buffering = 0

    async def log(self, row: Row) -> None:
        line = dumps({"iter": self.step, "_time": time(), **row}, option=LINE)
        await asyncio.to_thread(self.file.write, line)
        self.step += 1


class TensorboardX(Contender):
    name = "tensorboardX"
    formats = ("tensorboard",)

    async def open(self) -> None:
        self.writer = SummaryWriter(str(self.directory))
        if self.workload.kind == "images":
            self.log = self._log_image

    def log(self, row: Row) -> None:
        for key, value in row.items():
            self.writer.add_scalar(key, value, self.step)
        self.step += 1

    def _log_image(self, row: Row) -> None:
        self.writer.add_image("frame", row["frame"], self.step, dataformats="HWC")
        self.step += 1

    async def flush(self) -> None:
        self.writer.flush()

    async def finish(self) -> None:
        self.writer.close()  # Its flush() does not wait for the events in its queue.

    async def close(self) -> None:
        self.writer.close()


class Aiofiles(Contender):
    """Unbuffered, so that a row takes one thread hop and not two."""

    name = "aiofiles per row"
    is_awaited = True

    async def open(self) -> None:
        self.file = await aiofiles.open(self.directory / "history.json", "wb", buffering=0)

    async def log(self, row: Row) -> None:
        await self.file.write(dumps({"iter": self.step, "_time": time(), **row}, option=LINE))
        self.step += 1

    async def flush(self) -> None: ...

    async def close(self) -> None:
        await self.file.close()


class QueueThread(FilePeer):
    """An unbounded queue of copied rows, and a thread that runs buffered orjson."""

    name = "queue and thread"

    async def open(self) -> None:
        await super().open()
        self.queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._write, daemon=True)
        self.thread.start()

    def log(self, row: Row) -> None:
        self.queue.put((self.step, time(), row.copy()))
        self.step += 1

    def _write(self) -> None:
        while (item := self.queue.get()) is not None:
            if type(item) is tuple:
                self.file.write(dumps({"iter": item[0], "_time": item[1], **item[2]}, option=LINE))
            else:
                self.file.flush()
                item.set_result(None)

    async def flush(self) -> None:
        flushed: Future[None] = Future()
        self.queue.put(flushed)
        await asyncio.wrap_future(flushed)

    async def close(self) -> None:
        self.queue.put(None)
        self.thread.join()
        await super().close()


OPTIONAL = (Trackio,) if IS_INSTALLED else ()
PEERS = (OrjsonBuffered, OrjsonPerRow, TensorboardX, Aiofiles, QueueThread, *OPTIONAL)
