"""`follow()` gives each row once, under asyncio and trio."""

import os

import anyio
import pytest
from blockbuster import blockbuster_ctx

from steptally import EventStorage, open_run
from steptally.sinks import Jsonl

from support import kill, writer_of


async def take(rows, count):
    with anyio.fail_after(60):
        return [(row["iter"], row["x"]) for row in [await anext(rows) for _ in range(count)]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sink", "backend"),
    [
        ("jsonl", "asyncio"),
        ("jsonl.zst", "trio"),
        ("csv", "trio"),
        ("tensorboard", "trio"),
        ("mindspore", "asyncio"),
    ],
)
def test_through_a_rewrite_a_reopen_and_a_rewind(run, sink, backend):
    async def main():
        async with EventStorage(run, sinks=[sink]) as storage:
            rows = open_run(run).follow()
            storage.log({"x": 1})
            await storage.flush(durable=False)
            assert await take(rows, 1) == [(0, 1)]
            storage.log({"x": 2, "late": 0})
        assert await take(rows, 1) == [(1, 2)]
        async with EventStorage(run, sinks=[sink]) as storage:
            storage.log({"x": 3})
        assert await take(rows, 1) == [(2, 3)]
        async with EventStorage(run, sinks=[sink], resume=1) as storage:
            for x in (2, 5, 6):
                storage.log({"x": x})
        assert await take(rows, 3) == [(1, 2), (2, 5), (3, 6)]
        await rows.aclose()

    anyio.run(main, backend=backend)


async def test_a_file_that_is_torn_cut_back_and_written_again(tmp_path):
    lines = [Jsonl().encode([{"iter": step, "x": 0}]) for step in range(4)]
    path = tmp_path / "log.jsonl"
    path.write_bytes(lines[0] + lines[1] + lines[2][:5])
    rows = open_run(path).follow()
    assert await take(rows, 2) == [(0, 0), (1, 0)]
    os.truncate(path, len(lines[0]))
    with path.open("ab") as file:
        file.write(lines[3] + lines[1] + lines[1])
    assert await take(rows, 2) == [(3, 0), (1, 0)]
    await rows.aclose()


async def test_a_key_that_a_csv_held_in_extra_and_then_gave_a_column(tmp_path):
    path = tmp_path / "progress.csv"
    path.write_text('iter,_time,x,_extra\n0,1.5,7,"{""text"":""[1,2]""}"\n')
    rows = open_run(path).follow()
    assert await take(rows, 1) == [(0, 7)]
    path.write_text('iter,_time,x,text\n0,1.5,7,"[1,2]"\n1,2.5,8,\n')
    assert await take(rows, 1) == [(1, 8)]
    await rows.aclose()


async def test_a_shard_that_appears_later_and_no_blocking_call(run):
    async with EventStorage(run, shard="a") as storage:
        storage.log({"x": 1})
    rows = open_run(run).follow()
    assert (await anext(rows))["_shard"] == "a"
    async with EventStorage(run, shard="b") as storage:
        storage.log({"x": 2})
    with blockbuster_ctx():
        assert (await anext(rows))["_shard"] == "b"
    await rows.aclose()


@pytest.mark.slow
@pytest.mark.parametrize(
    "sinks", [["jsonl", "csv", "tensorboard"], ["jsonl.zst"], ["csv"], ["tensorboard"]]
)
async def test_through_a_killed_writer_a_killed_program_and_a_rewind(run, script, warned, sinks):
    code = f"""
        import sys
        from steptally import EventStorage

        resume, x = eval(sys.argv[1])
        with EventStorage("run", sinks={sinks}, resume=resume) as storage:
            while True:
                for _ in range(500):
                    storage.log({{"x": x}})
                print(flush=True)
                input()
    """

    def points(start, x):
        return [(step, x) for step in range(start, start + 500)]

    program = script(code, (None, 1))
    program.read_line()
    rows = open_run(run).follow()
    assert await take(rows, 500) == points(0, 1)
    program.tell()
    program.read_line()
    kill(writer_of(program.pid))
    program.tell()
    assert await take(rows, 1000) == points(500, 1) + points(1000, 1)
    for resume, start, x in [(None, 1500, 2), (700, 700, 3)]:
        program.process.kill()
        program.process.wait()
        program = script(code, (resume, x))
        assert await take(rows, 500) == points(start, x)
    await rows.aclose()
    assert warned == []


async def test_a_later_session_without_the_followed_format_is_pointed_out(run, warned):
    async with EventStorage(run) as storage:
        storage.log({"x": 1})
    rows = open_run(run).follow()
    assert await take(rows, 1) == [(0, 1)]
    for sinks, x in ((["csv"], 2), (["jsonl", "csv"], 3)):
        async with EventStorage(run, sinks=sinks) as storage:
            storage.log({"x": x})
    assert await take(rows, 1) == [(2, 3)]
    await rows.aclose()
    assert len(warned) == 1 and "progress.csv" in warned[0]
