"""Seeded training programs, run once to their end, and once with kills and resumes on the way.

`python random_programs.py mark|step FIRST_SEED END_SEED` leaves both runs of each seed in the
working directory, as `<seed>/whole/run` and `<seed>/resumed/run`.
"""

import asyncio
import json
import os
import random
import signal
import sys
import time
import traceback
import warnings
from contextlib import AsyncExitStack, chdir
from pathlib import Path

import numpy as np

from steptally import EventStorage, SteptallyWarning

STREAMS = ["", "", "rollouts", "eval/hard"]
OBSERVED = {
    "plain": {},
    "spread": {"std": True, "quantiles": (0.5, 0.9)},
    "recent": {"window": 7},
    "long": {"window": 3000, "std": True},
}
SINKS = [
    *[["jsonl", "csv", "tensorboard"]] * 2,
    ["jsonl.zst", "jsonl", "csv", "tensorboard"],
    ["jsonl.zst"],
    ["csv"],
]
CHECKPOINT = "checkpoint"


class OnADevice:
    """A number that takes a moment to arrive, as JAX's do."""

    shape = ()

    def __init__(self, number):
        self.number = number

    def block_until_ready(self):
        time.sleep(0.001)

    def item(self):
        self.block_until_ready()
        return self.number


class Program:
    """A list of calls. Each is a shard, a stream, a function below, and its arguments."""

    def __init__(self, seed, by):
        self.chance = chance = random.Random(f"{by} {seed}")
        self.by_mark = by == "mark"
        self.shards = chance.choice([[None], [None], [0, 1]])
        self.options = {
            "config": {"seed": seed},
            "sinks": chance.choice(SINKS),
            "writer": chance.choice(["thread", "thread", "process"]),
            "flush_period": chance.choice([0.001, 1]),
            "workers": 0,
            "trace": True,
            "provenance": False,
        }
        self.calls = []
        gives_steps = {name: chance.random() < 0.5 for name in STREAMS}
        for step in range(8):
            for shard in self.shards:
                if self.by_mark:
                    self._draw_anything(shard, step)
                else:
                    self._draw_a_step(shard, step, gives_steps)
            if not self.by_mark and chance.random() < 0.5:
                self.calls.append((CHECKPOINT, step + 1))

    def _draw_anything(self, shard, near):
        """A mark restores any state, so any call may follow any other."""
        chance = self.chance
        for _ in range(10):
            name, step = chance.choice(STREAMS), chance.choice([None, near + chance.randint(-2, 9)])
            root_step = chance.choice([None, None, near]) if name else None
            kind = chance.choices(["during", "row", "step", "move"], [12, 6, 1, 0.3])[0]
            if kind == "during":
                self.calls.append((shard, name, *self._during_a_step(name, step)))
            elif kind == "row":
                self.calls.append((shard, name, *self._row(step, root_step, 3)))
            else:
                self.calls.append((shard, name, *[(end_step,), (move, near)][kind == "move"]))
            if chance.random() < 0.1:
                self.calls.append((CHECKPOINT, None))

    def _draw_a_step(self, shard, step, gives_steps):
        """A step restores what has been written. So each stream ends the step with a row."""
        chance, used = self.chance, {}
        for _ in range(chance.randrange(10)):
            name = chance.choice(STREAMS)
            at = step if gives_steps[name] else None
            function, *arguments = self._during_a_step(name, at)
            if at is not None and function in (put, save_artifact, nest):  # These go by `iter`.
                self.calls.append((shard, name, move, at))
            if gives_steps[""] and function in (summarize, update_config):
                self.calls.append((shard, "", move, step))
            self.calls.append((shard, name, function, *arguments))
            used[name] = at
        used[""] = step if gives_steps[""] else None
        # A stream that comes after the root's row says which step it belongs to.
        has_ended = False
        for name in chance.sample(sorted(used), len(used)):
            is_late = has_ended and name
            self.calls.append((shard, name, *self._row(used[name], step if is_late else None, 1)))
            has_ended |= not name

    def _during_a_step(self, name, step):
        chance, number = self.chance, self.chance.random()
        return chance.choice(
            [
                *[(observe, chance.choice([*OBSERVED]), number, chance.choice([0, 5, 2500]))] * 5,
                *[(count, chance.choice(["frames", "tokens"]), chance.choice([3, 0.25]))] * 3,
                (put, chance.choice(["lr", "note"]), chance.choice([number, "text", [1, 2]])),
                (span,),
                (media, chance.choice(["image", "histogram", "text"]), number, step),
                (save_artifact, number),
                (summarize, chance.choice("abc"), chance.choice([number, None])),
                (update_config, chance.choice("xy"), number),
                *[(nest, number)] * (chance.random() < 0.2),
            ]
        )

    def _row(self, step, root_step, most_rows):
        chance = self.chance
        values = {key: chance.random() for key in chance.sample("pqrs", chance.randint(1, 2))}
        function = chance.choice([log, log, alog, log_batch])
        return function, values, step, root_step, chance.randint(1, most_rows)

    async def run(self, may_be_killed):
        """Go on from the saved checkpoint, or else from the start."""
        saved = Path("checkpoint.json")
        first, resumes = json.loads(saved.read_text()) if saved.exists() else (0, [0, 0])
        async with AsyncExitStack() as stack:
            may_be_killed()
            roots = {}
            for shard, resume in zip(self.shards, resumes, strict=False):
                storage = EventStorage("run", shard=shard, resume=resume, **self.options)
                roots[shard] = await storage.aopen()
                stack.push_async_callback(storage.aclose)
            for place, (shard, name, *call) in enumerate(self.calls[first:], first + 1):
                if shard != CHECKPOINT:
                    function, *arguments = call
                    root = roots[shard]
                    await function(root.stream(name) if name else root, *arguments)
                    continue
                marks = [await root.checkpoint() for root in roots.values()]
                draft = Path("checkpoint.new")
                draft.write_text(json.dumps([place, marks if self.by_mark else [name, name]]))
                draft.rename(saved)


async def log(storage, values, step, root_step, _):
    storage.log(values, step, root_step=root_step)


async def alog(storage, values, step, root_step, _):
    arriving = {key: OnADevice(value) for key, value in values.items()}
    unawaited.append(asyncio.create_task(storage.alog(arriving, step, root_step=root_step)))


async def log_batch(storage, values, step, root_step, rows):
    columns = {key: value + np.arange(rows) for key, value in values.items()}
    storage.log_batch(columns, step, root_step=root_step)


async def end_step(storage):
    storage.step()


async def move(storage, step):
    storage.iter = step


async def put(storage, key, value):
    storage.put(key, value)


async def observe(storage, key, number, size):
    storage.observe(key, number * np.arange(size) if size else number, **OBSERVED[key])


async def count(storage, key, n):
    storage.count(key, n)


async def span(storage):
    with storage.timer("seconds", window=4):
        pass


async def media(storage, kind, number, step):
    value = {"image": [[number]], "histogram": [0, number], "text": str(number)}[kind]
    getattr(storage, f"put_{kind}")(kind, value, step)


async def save_artifact(storage, number):
    storage.put_artifact("model", ".txt", lambda path: Path(path).write_text(str(number)))


async def summarize(storage, key, value):
    if value is None:
        storage.summary.pop(key, None)
    else:
        storage.summary[key] = storage.summary.get(key, 0) + value


async def update_config(storage, key, value):
    storage.update_config({key: value})


async def nest(storage, number):
    # Entering a stream again would close it, so the nested storage goes below a bare context.
    await storage.__aenter__()
    async with EventStorage("inner", writer="thread", workers=0, provenance=False) as inner:
        inner.log({"number": number})


unawaited = []


def attempt(program, calls_until_kill):
    """Run it in a child, which is killed at that Python call. Return whether it came to its end."""

    def count_down(*_):
        nonlocal calls_until_kill
        if (calls_until_kill := calls_until_kill - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            asyncio.run(program.run(lambda: sys.settrace(count_down)))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL), f"{Path.cwd()} ended with {status}"
    return status == 0


def main(by, first_seed, end_seed):
    import steptally.storage.resume.departed  # The children would each import these again.
    import steptally.writer.server  # noqa: F401

    warnings.simplefilter("error", SteptallyWarning)
    warnings.filterwarnings("ignore", "(?s).*(ended in mid-row|set aside|torn)")
    kills = 0
    for seed in range(int(first_seed), int(end_seed)):
        program = Program(seed, by)
        for name in ("whole", "resumed"):
            Path(f"{seed}/{name}").mkdir(parents=True)
        with chdir(f"{seed}/whole"):
            attempt(program, -1)
        with chdir(f"{seed}/resumed"):
            for _ in range(3):
                kills += not attempt(program, program.chance.randrange(1, 60 * len(program.calls)))
            attempt(program, -1)
    print(kills)


if __name__ == "__main__":
    main(*sys.argv[1:])
