"""One seed's life of a run: it is opened, logged to, harmed and resumed, again and again.

The writer, the queue and the caller's claim are the real ones. This stands in for the link between
them, for threads, which become turns of the loop, and for the clock.
"""

import asyncio
import itertools
import random
import selectors
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from steptally import WriteError, core
from steptally.core import protocol
from steptally.core.memory import SharedMemory
from steptally.formats.compressed import frames
from steptally.formats.csv import file as csv
from steptally.formats.events import file as events
from steptally.schema.attempts import new_attempt
from steptally.storage.backlog import Overload
from steptally.storage.client.claim import Claim
from steptally.storage.resume.start import Start
from steptally.storage.stream import Destination, Stream
from steptally.storage.values import recipes
from steptally.util import disk
from steptally.writer import status, task, threads
from steptally.writer.hosting import HostedRun, Request
from steptally.writer.output import Allowance
from steptally.writer.pool import Dispatcher

from simulation.judge import FORMATS, STREAMS, Judge, read
from simulation.meddling import Meddler
from simulation.system import Killed, System

CAP = 1 << 20
SINKS = [("history.json", "jsonl"), ("progress.csv", "csv"), ("tensorboard", "tensorboard")]
SINKS += [("history.json.zst", "jsonl.zst")]
PATIENCE_S = 600
MAX_TURNS = 200_000

DEATHS = ("writer killed", "both killed", "power loss")
AT_ANY_CALL = ("move", "delete", "replace_file", "delete_file")
BETWEEN_JOBS = ("cut_file", "delete_stream")  # Their races with a write take microseconds.
WEIGHTS = {"failed call": 8, "short write": 2, "full disk": 3, "writer killed": 8}
WEIGHTS |= {"both killed": 2, "power loss": 4} | dict.fromkeys(AT_ANY_CALL + BETWEEN_JOBS, 1)


class Crash(Exception):
    """The caller has died, and its writer with it."""


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now, self._turns = 0.0, 0
        super().__init__(selectors.SelectSelector())
        self._selector.select = self._skip_ahead

    def time(self):
        return self.now

    def _skip_ahead(self, timeout):
        self.now, self._turns = self.now + timeout, self._turns + 1
        assert self._turns != MAX_TURNS, "it goes round in circles"
        return []

    def _write_to_self(self):
        pass


class World:
    def __init__(self, seed, fault_count):
        self.chance = random.Random(seed)
        self.done = Counter()
        self.story = []
        self.system = System(self.chance, self._on_call)
        self.judge = Judge(self.system)
        self.meddler = Meddler(self)
        self.home = "/runs/sweep/one"
        self.may_be_torn = False
        self._faults_left = fault_count
        self._fault = self._death = self._writer = None
        self._is_open = self._is_calm = self._is_refused = False
        self._marks, self._mark_epoch = [], 0
        self._maybe_abandoned = set()
        self._numbers = itertools.count(1)

    def live(self):
        chance, self._loop = self.chance, VirtualTimeLoop()
        system = self.system

        class File(disk.File):
            def close(self):  # That of a killed writer may be collected after the simulation.
                self._fd = self._fd if disk.os is system else -1
                super().close()

        replaced = {
            (disk, "File"): File,
            (disk, "os"): self.system,
            (disk, "fcntl"): self.system,
            (threads, "_threads"): SimpleNamespace(start=self._start_job),
            (events, "time"): SimpleNamespace(time=lambda: 1e9 + self._loop.now),
            (status, "time"): SimpleNamespace(time=lambda: 1e9 + self._loop.now),
            (task, "_BATCH_BYTES"): chance.choice([200, 1000, 1 << 19]),
            (frames, "FRAME_BYTES"): chance.choice([150, 1 << 18]),
            (csv, "_FREE_BYTES"): chance.choice([0, 1 << 20]),
            (csv, "_REWRITES"): chance.choice([0.2, 1]),
        }
        with ExitStack() as patches, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            for (module, name), value in replaced.items():
                patches.enter_context(patch.object(module, name, value))
            runner.run(self._sessions())

    def forget_marks(self):
        self._marks, self._mark_epoch = [], self._mark_epoch + 1

    # Faults.

    def _arm(self):
        if self._fault is None and self._faults_left and not self._is_calm:
            (kind,) = self.chance.choices(list(WEIGHTS), list(WEIGHTS.values()))
            # Most calls only look, so half of the faults wait for one that changes something.
            self._fault_needs_change = self.chance.random() < 0.5
            longest = self.chance.choice([10, 100, 400]) // (1 + 4 * self._fault_needs_change)
            self._fault, self._countdown = kind, self.chance.randrange(longest)

    def _on_call(self, call):
        if call == "death":
            return self._kill_writer()
        is_change = call in ("write", "fsync", "replace", "link", "unlink", "mkdir", "ftruncate")
        kind = self._fault
        if (
            not kind
            or self.system.process == "caller"
            or (self._fault_needs_change and not is_change)
        ):
            return None
        self._countdown -= 1
        if (
            self._countdown >= 0
            or kind in BETWEEN_JOBS
            or (kind == "short write" and call != "write")
        ):
            return None
        if kind in AT_ANY_CALL:
            return self._meddle()
        self._note_fault(f"at {call}")
        if kind == "full disk":
            self.system.is_full = True
            self._loop.call_later(
                self.chance.choice([0.01, 1, 5]), setattr, self.system, "is_full", False
            )
        if kind in DEATHS:
            self._death = kind
        return (
            "die" if kind in DEATHS else {"failed call": "fail", "short write": "short"}.get(kind)
        )

    def _meddle(self):
        if self._is_open and getattr(self.meddler, self._fault)():
            self._note_fault(f"leaving the run at {self.home}")
        else:
            self._fault = None

    def _note_fault(self, detail):
        self.story.append(f"FAULT {self._fault} {detail}")
        self.done[self._fault] += 1
        self._fault, self._faults_left = None, self._faults_left - 1
        if self.chance.random() < 0.5:  # Often the next one hits the recovery.
            self._arm()

    def _calm_down(self):
        self._fault, self._is_calm, self.system.is_full = None, True, False
        self.meddler.clear_the_way()

    # The writer.

    def _start_writer(self, earlier_id):
        self._writer = self.system.process = name = f"writer {next(self._numbers)}"
        anchor = disk.Anchor(self.claim.anchor.path, self.system.dup(self.claim.anchor.fd))
        self.system.process = "caller"
        self._hosted = HostedRun(self._memory, anchor, self._options, self._hear)
        dispatcher = Dispatcher(None, 0, distrusts_sinks=False)
        allowance = Allowance(self.chance.choice([8, 1024]))
        self._life = asyncio.create_task(
            self._hosted.live(0, earlier_id, dispatcher, allowance), name=name
        )
        self._life.add_done_callback(lambda _: self._news.set())

    def _start_job(self, job):
        def run(writer=self._writer):
            if self._fault in BETWEEN_JOBS and self._countdown < 0:
                self._meddle()
            if writer not in self.system.dead:
                self.system.process = writer
                try:
                    job()
                finally:
                    self.system.process = "caller"

        self._loop.call_later(self.chance.random() * self.chance.choice([0.001, 0.001, 0.03]), run)

    def _kill_writer(self):
        self.system.kill(self._writer)
        for other in asyncio.all_tasks(self._loop) - {self._driver}:
            other.cancel()

    def _hear(self, kind, request, content):
        if kind in (protocol.REPLY, protocol.ERROR):
            self._answers[request] = kind, content
            self._news.set()
        elif kind == protocol.MOVED_IN:
            self._loop.call_later(self.chance.random() * 0.01, self.claim.renew)
        elif kind == protocol.WARNING:
            self.story.append(f"warning: {content}")

    async def _wait(self, condition, seconds=None, ask=lambda: None):
        """As the link does, restart a writer that dies meanwhile, and ask it again."""
        ask()
        timer = self._loop.call_later(seconds or PATIENCE_S, self._news.set)
        while self._loop.now < timer.when() - 1e-6 or self._death:
            if death := self._death:
                await asyncio.wait([self._life])
                self._death = None
                if death != "writer killed" or not self._is_open or self._hosted.orphaned.is_set():
                    timer.cancel()
                    raise Crash(death)
                self._start_writer(self.claim.run_id)
                ask()
            if self._life.done():
                self._life.result()
            if condition():
                return timer.cancel()
            self._news.clear()
            await self._news.wait()
        assert seconds, "the writer hangs"
        return None

    async def _ask(self, verb, durable=True, position=None):
        """Return the answer, or raise WriteError."""
        number, position = next(self._numbers), position or self._queue.accepted()[0]
        arguments = {"position": position, "durable": durable, "artifacts": [], "totals": {}}
        arguments["ending"] = {"status": "finished"}
        await self._wait(
            lambda: number in self._answers or self._life.done(),
            ask=lambda: self._hosted.submit(Request(verb, number, arguments)),
        )
        kind, content = self._answers.pop(number, (protocol.REPLY, None))
        self.story.append(
            f"{verb}, durable={durable}, after row {self.judge.count}: {kind} {content}"
        )
        if kind == protocol.ERROR:
            assert content[0] == "WriteError"
            raise WriteError(content[1])
        return content

    # The caller.

    async def _sessions(self):
        self._driver, self._news = asyncio.current_task(), asyncio.Event()
        is_last = False
        while not is_last:
            is_last, self._is_calm = not self._faults_left, False
            self._calm_down()
            self._is_calm, self._answers = False, {}
            self._memory = SharedMemory.create(CAP, between_processes=False)
            self._queue = core.Queue(self._memory.queue_area(), CAP, CAP, CAP, None)
            self.claim = Claim(Path(self.home), lambda directory: None)
            try:
                if await self._open():
                    await self._train()
                    await self._end()
                else:
                    assert self._is_refused or not is_last, "a run that nothing harms does not open"
                    is_last = False
                self.claim.close()
                assert not self.system.descriptors, (
                    f"left open: {[d.name for d in self.system.descriptors.values()]}"
                )
            except Crash as crash:
                self.claim.close()
                loses_power = crash.args == ("power loss",)
                if loses_power:
                    self.system.lose_power()
                    self.judge.flushed = self.judge.durable
                self.judge.excuse_after(self.judge.flushed)
            self._is_open = False
            self._queue.release()

    async def _open(self):
        judge, resume, abandoned = self.judge, None, set()
        if not self._maybe_abandoned and (roll := self.chance.random()) < 0.6:
            if roll < 0.4 and self._marks:
                del self._marks[self.chance.randint(1, len(self._marks)) :]
                resume, last_kept = self._marks[-1]
                abandoned = {number for number in judge.rows if number > last_kept}
            else:
                resume = self.chance.choice([0, *(step for _, step, _ in judge.rows.values())])
                abandoned = {n for n, (_, step, _) in judge.rows.items() if step >= resume}
                self.forget_marks()
            self._maybe_abandoned = abandoned
        period_s = self.chance.choice([0.01, 1])
        self._options = protocol.RunOptions(
            *(self.home.encode(), "run", period_s, 60, 0, {"lr": 1}, resume, [], [], False),
            attempt=new_attempt(str(next(self._numbers)), 1e9),
            process=None,
            working_directory=None,
        )
        self._memory.declare((0, "", SINKS, []))
        self._arm()
        self._start_writer(None)
        await self._wait(lambda: 0 in self._answers)
        kind, found = self._answers[0]
        self.story.append(f"open, abandoning {sorted(abandoned)}: {kind} {found}")
        if kind == protocol.ERROR:
            # A power loss may take the root's rows and leave a stream's, which no step then parts.
            is_unclear = found[0] == "ResumeError" and "does not say which rows" in found[1]
            assert found[0] == "WriteError" or is_unclear, found
            self._is_refused = is_unclear
            await self._wait(self._life.done)
            return False

        self._settle_rewind(is_certain=resume is not None)
        self.may_be_torn = False
        judge.check(self.home, is_settled=True)
        judge.keep_what_is_there(self.home)
        judge.flushed = judge.count
        self.claim.run_id, self._is_open = found["id"], True
        highest = found["highest_steps"][""]
        steps = [judge.rows[number][1] for number in judge.numbers_in(self.home, "", FORMATS[0])]
        assert not steps or highest >= max(steps), "the counter would go back"
        self._streams = {}
        self._stream("", 0 if highest is None else highest + 1)
        return True

    def _settle_rewind(self, *, is_certain):
        """One that was interrupted has happened in every file, or in none."""
        judge, numbers, self._maybe_abandoned = self.judge, self._maybe_abandoned, set()
        there = {
            n for s in STREAMS for kind in FORMATS for n in judge.numbers_in(self.home, s, kind)
        }
        if numbers and (is_certain or not numbers & there):
            rewound = self.system.find(f"{self.home}/.steptally/rewound")
            folders = self.system.nodes(rewound) if rewound else []
            for kind in FORMATS[:2]:
                aside = {n for f in folders for n in read(f, kind, may_be_torn=True)["numbers"]}
                owed = set().union(*(judge.owed[stream, kind] for stream in STREAMS))
                assert numbers & owed <= aside, "abandoned rows were not kept"
            judge.abandon(numbers)

    def _stream(self, name, first_step=0):
        if name not in self._streams:
            number = len(self._streams)
            to = Destination(self._queue, Overload("", CAP, "raise"), None, lambda *note: None)
            if name:
                self._memory.declare((number, name, SINKS, []))
            root = self._streams.get("")
            self._streams[name] = Stream(to, number, name, (), Start(first_step), root)
        return self._streams[name]

    def _log(self):
        chance, root = self.chance, self._streams[""]
        name = chance.choice(["", "", *STREAMS])
        stream, step = self._stream(name), root.appender.iter
        if name:  # Once a `log(step=)` has ended the root's step, this row belongs to the next.
            step = max(step, root.appender.next_step)
        if chance.random() < 0.08:
            number = self.judge.log(name, step, None)
            image = recipes.image("image", np.full((1, 1), number % 256, np.uint8), "HW")
            return stream.put_media("image", image, None, "image", at_time=number)
        values = {"n": self.judge.count + 1}
        if chance.random() < 0.3:
            values[f"late{chance.randrange(3 + self.judge.count // 5)}"] = chance.choice(
                [0.5, 'a,"b"\nc']
            )
        late_step = chance.randint(0, step) if not name and chance.random() < 0.1 else None
        number = self.judge.log(name, step if late_step is None else late_step, values)
        return stream.log_at(number, values, late_step)

    async def _train(self):
        for _ in range(self.chance.choice([2, 6, 20])):
            self._arm()
            for _ in range(self.chance.choice([0, 1, 2, 5])):
                self._log()
            try:
                await self.chance.choice(
                    [self._pause, self._flush, self._flush, self._checkpoint]
                )()
            except WriteError:
                if self.chance.random() < 0.3:  # Once all is mended, the next flush must succeed.
                    self._calm_down()
                    await self._wait(lambda: False, 1)
                    await self._flush()
                    self._is_calm = False

    async def _pause(self):
        await self._wait(lambda: False, self.chance.choice([0.001, 0.02, 0.3]))
        self.judge.check_strangers()

    async def _flush(self):
        await self._ask(protocol.FLUSH, durable := self.chance.random() < 0.4)
        self._keep_promise(durable=durable)

    async def _checkpoint(self):
        self._queue.mark(self._queue.accepted()[0])
        epoch, places = self._mark_epoch, await self._ask(protocol.CHECKPOINT)
        self._keep_promise(durable=True)
        # A mark is refused later if it describes a file that was cut, or is now another run's.
        is_sound = not (self.may_be_torn or self.meddler.is_in_the_way)
        if places and epoch == self._mark_epoch and is_sound:
            self._marks.append((places | {"run": self.claim.run_id}, self.judge.count))

    async def _end(self):
        """By a close, or by the caller's death. Either way the writer finishes the run."""
        self._arm()
        for _ in range(self.chance.choice([0, 3])):
            self._log()
        if is_orphaned := self.chance.random() < 0.3:
            self.claim.release()
            self._hosted.orphaned.set()
        faults_left, was_full = self._faults_left, self.system.is_full
        while not self._life.done():
            if not is_orphaned:
                with suppress(WriteError):
                    await self._ask(protocol.CLOSE)
            await self._wait(self._life.done, 2)
            self.meddler.clear_the_way()
        self._keep_promise(durable=True)
        if faults_left == self._faults_left and not was_full:
            attempt = self._options.attempt["id"]
            self.judge.check_ending(self.home, attempt, "killed" if is_orphaned else "finished")

    def _keep_promise(self, *, durable):
        judge = self.judge
        judge.check(self.home, is_settled=not self.may_be_torn)
        judge.flushed = judge.count
        judge.durable = judge.count if durable else judge.durable
        self.done["promises checked"] += 1


def live_through(world, seed, *, story_lines, story_width):
    """Return how often each fault was injected. A failure names its seed, and tells its story."""
    try:
        world.live()
    except (Exception, Killed) as error:
        story = "\n".join(line[:story_width] for line in world.story[-story_lines:])
        raise AssertionError(f"{story}\nSeed {seed} failed: {error!r:.500}") from error
    return world.done


def simulate(seed, fault_count=25):
    return live_through(World(seed, fault_count), seed, story_lines=25, story_width=300)
