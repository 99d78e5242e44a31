"""The other ways to log, each in its fastest ordinary form, and with one method call a row."""

import asyncio
import copy
import csv
import json
import queue
import threading
from concurrent.futures import Future
from time import time
from typing import Any

import aiofiles
import aiologger
import loguru
import orjson
from aiologger.handlers.files import AsyncFileHandler
from orjson import dumps
from tensorboardX import SummaryWriter
from tensorboardX.record_writer import RecordWriter

from benchmarks.contenders import Contender
from benchmarks.workloads import Row

NUMPY = orjson.OPT_SERIALIZE_NUMPY
LINE = NUMPY | orjson.OPT_APPEND_NEWLINE

# Made once: json.dumps with any option builds an encoder on every call.
encode_json = json.JSONEncoder(default=lambda value: value.tolist(), check_circular=False).encode

# tensorboardX fsyncs at every flush. No other contender is timed doing that, so it is let off.
RecordWriter.flush = lambda self: self._writer.flush()


class FilePeer(Contender):
    file_name = "history.json"
    mode = "wb"
    buffering = -1

    async def open(self) -> None:
        self.file = (self.directory / self.file_name).open(self.mode, self.buffering)

    async def flush(self) -> None:
        self.file.flush()

    async def close(self) -> None:
        self.file.close()


class Json(FilePeer):
    name = "json"
    mode = "w"

    def log(self, row: Row) -> None:
        self.file.write(encode_json({"iter": self.step, "_time": time(), **row}) + "\n")
        self.step += 1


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


class Csv(FilePeer):
    """It is told every column in advance, since it cannot add one."""

    name = "csv.DictWriter"
    formats = ("csv",)
    needs_keys = True
    kinds = ("scalars",)

    async def open(self) -> None:
        self.file = (self.directory / "progress.csv").open("w", newline="")
        columns = ["iter", "_time", *self.keys]
        self.writer = csv.DictWriter(self.file, columns, extrasaction="ignore")
        self.writer.writeheader()

    def log(self, row: Row) -> None:
        self.writer.writerow({"iter": self.step, "_time": time(), **row})
        self.step += 1


class TensorboardX(Contender):
    name = "tensorboardX"
    formats = ("tensorboard",)
    kinds = ("scalars", "images")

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


class ThreeFormats(Contender):
    name = "json + csv + tensorboardX"
    formats = ("jsonl", "csv", "tensorboard")
    needs_keys = True
    kinds = ("scalars",)

    async def open(self) -> None:
        kinds = (Json, Csv, TensorboardX)
        self.parts = [kind(self.directory, self.workload, self.keys) for kind in kinds]
        for part in self.parts:
            await part.open()

    def log(self, row: Row) -> None:
        for part in self.parts:
            part.log(row)

    async def flush(self) -> None:
        for part in self.parts:
            await part.flush()

    async def finish(self) -> None:
        for part in self.parts:
            await part.finish()

    async def close(self) -> None:
        for part in self.parts:
            await part.close()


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


class Aiologger(Contender):
    """Awaited: otherwise its threads share one text file without a lock, and rows go missing."""

    name = "aiologger"
    is_awaited = True

    async def open(self) -> None:
        self.logger = aiologger.Logger()
        self.logger.add_handler(AsyncFileHandler(str(self.directory / "history.json")))

    async def log(self, row: Row) -> None:
        line = dumps({"iter": self.step, "_time": time(), **row}, option=NUMPY).decode()
        await self.logger.info(line)
        self.step += 1

    async def flush(self) -> None: ...

    async def close(self) -> None:
        await self.logger.shutdown()


class Loguru(Contender):
    name = "loguru, enqueue=True"

    async def open(self) -> None:
        self.logger = loguru.logger
        self.logger.remove()
        self.logger.add(self.directory / "history.json", format="{message}", enqueue=True)

    def log(self, row: Row) -> None:
        self.logger.info(dumps({"iter": self.step, "_time": time(), **row}, option=NUMPY).decode())
        self.step += 1

    async def flush(self) -> None:
        await self.logger.complete()

    async def close(self) -> None:
        self.logger.remove()


class QueueThread(FilePeer):
    """An unbounded queue of copied rows, and a thread that runs buffered orjson."""

    name = "queue and thread"

    async def open(self) -> None:
        await super().open()
        self.copy = copy.deepcopy if self.workload.kind == "rollouts" else dict.copy
        self.queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._write, daemon=True)
        self.thread.start()

    def log(self, row: Row) -> None:
        self.queue.put((self.step, time(), self.copy(row)))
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


SYNCHRONOUS = (Json, OrjsonBuffered, OrjsonPerRow, Csv)
PEERS = (*SYNCHRONOUS, TensorboardX, Aiofiles, Aiologger, Loguru, QueueThread)
