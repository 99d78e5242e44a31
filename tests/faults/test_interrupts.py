"""Ctrl-C, signal handlers, cancellations and tracers, at the worst instants.

What could hang runs as a program of its own, which prints its stacks and ends if it does.
"""

import asyncio
import json
import signal
from collections import Counter

import pytest

from steptally import EventStorage

from support import PATIENCE_S, counting, json_rows, series, wait_until

WATCHDOG = f"""
    import faulthandler

    def still_alive():
        faulthandler.dump_traceback_later({PATIENCE_S / 2}, exit=True)

    still_alive()
"""

# A profiler stands in for the signal, because it can choose the instant. It acts only where CPython
# runs handlers: on entering a function, and on return from one in C. Line events would also fire
# between the end of a `with lock:` body and the release, which no signal can reach.
SWEEP = """
    import gc, inspect, json, sys, warnings
    from collections import defaultdict
    from steptally import EventStorage, StorageClosedError

    operation, *reactions = sys.argv[1:]
    warnings.simplefilter("ignore")
    gc.disable()  # An exception in a finalizer would reach nobody.
    RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE
    LAST_INSTANT = 400  # A wait that polls has no last one.
    IS_OPEN = operation.startswith("open")
    IS_FULL = operation == "log into a full queue"
    PADDING = {"padding": "x" * 40_000} if IS_FULL else {}

    def new_storage():
        return EventStorage(reaction, None, 1000, sinks=["jsonl"], max_pending_bytes=1 << 16)

    def record(key, call):
        tried[key].append(number)
        call()
        accepted[key].append(number)

    def log(key, step=None, **more):
        record(key, lambda: storage.log({key: number, **more}, step))

    def put(key):
        record(key, lambda: storage.put(key, number))

    def set_iter():
        storage.iter += 5

    OPERATIONS = {
        "open, then the same storage": lambda: storage.open(),
        "open, then a new storage": lambda: storage.open(),
        "log": lambda: log("own"),
        "log ahead": lambda: log("own", storage.iter + 5),
        "log into a full queue": lambda: log("own", **PADDING),
        "put": lambda: put("own"),
        "step": lambda: storage.step(),
        "set iter": set_iter,
        "flush": lambda: storage.flush_history(),
        "checkpoint": lambda: storage.checkpoint_sync(),
        "close": lambda: storage.close(),
    }

    def react():
        if reaction == "interrupt":
            raise interrupt
        try:
            if reaction == "log":
                log("handler")
            elif reaction == "flush":
                storage.flush_history()
            else:
                storage.close()
        except StorageClosedError:
            assert IS_OPEN or operation == "close"

    def is_reached(instant):
        events = 0

        def profile(frame, event, _):
            nonlocal events
            if event == "c_return" or (event == "call" and not frame.f_code.co_flags & RESUMABLE):
                events += 1
                if events == instant:
                    sys.setprofile(None)
                    react()

        try:
            sys.setprofile(profile)
            OPERATIONS[operation]()
        except KeyboardInterrupt as error:
            assert error is interrupt
        except StorageClosedError:
            assert reaction == "close" and events == instant
        else:
            assert reaction != "interrupt" or events < instant, "the interrupt was swallowed"
        finally:
            sys.setprofile(None)
        return events >= instant

    def prepare():
        log("before", **PADDING)
        put("pending")
        storage.observe("reward", number)
        storage.count("frames")
        accepted["observed"].append(number)

    def go_on():
        global storage
        if operation == "open, then a new storage":
            if storage.writable:  # The open had ended.
                storage.close()
            storage = new_storage()
        if operation == "close" or reaction == "close":
            storage.close()
            storage = new_storage()
        storage.open()
        log("after")
        storage.flush_history()
        assert storage.stats().written == storage.stats().accepted

    for reaction in reactions:
        tried, accepted = defaultdict(list), defaultdict(list)
        reopens = IS_OPEN or operation == "close" or reaction == "close"
        stride = 3 if reopens and reaction != "interrupt" else 1
        instants = [*range(1, 12), *range(12, LAST_INSTANT, stride)]  # A short call has them all.
        storage = new_storage().open()
        for number, instant in enumerate(instants):
            still_alive()
            print(f"{reaction} at instant {instant}", file=sys.stderr)
            interrupt = KeyboardInterrupt(instant)
            if IS_OPEN:
                storage.close()
                storage = new_storage()
            else:
                prepare()
            was_reached = is_reached(instant)
            go_on()
            if not was_reached:
                break
        storage.close()
        print(json.dumps([number, tried, accepted]), flush=True)
"""

REACTIONS = ("interrupt", "log", "flush", "close")


def assert_written_once(rows, key, tried, accepted):
    """What a call that returned gave is there. What an interrupted one gave may be."""
    written = [row[key] for row in rows if key in row]
    assert [value for value, times in Counter(written).items() if times > 1] == [], key
    assert sorted(set(accepted) - set(written)) == [], key
    assert sorted(set(written) - set(tried)) == [], key


@pytest.mark.slow
@pytest.mark.parametrize(
    "operation",
    [
        "open, then the same storage",
        "open, then a new storage",
        "log",
        "log ahead",
        "log into a full queue",
        "put",
        "step",
        "set iter",
        "flush",
        "checkpoint",
        "close",
    ],
)
def test_an_interrupt_or_a_handler_at_any_instant(script, tmp_path, operation):
    out, _ = script(WATCHDOG + SWEEP, operation, *REACTIONS).finish()
    for reaction, line in zip(REACTIONS, out.splitlines(), strict=True):
        print("checking:", reaction)
        instants, tried, accepted = json.loads(line)
        assert instants > 0
        rows = json_rows(tmp_path / reaction)
        for key in tried:
            assert_written_once(rows, key, tried[key], accepted.get(key, []))
        observed = accepted.get("observed", [])
        means = [(row["reward/mean"], row["reward/count"]) for row in rows if "reward/mean" in row]
        assert means == [(number, 1) for number in observed]
        totals = [row["frames/total"] for row in rows if "frames/total" in row]
        assert totals == [number + 1 for number in observed]
        steps = [row["iter"] for row in rows]
        assert steps == sorted(steps)


SIGNALS_WHILE_FULL = """
    import gc, json, random, signal, sys, warnings
    from steptally import EventStorage

    warnings.simplefilter("ignore")
    gc.disable()
    delays, tried, accepted = random.Random(0), 0, []

    def handler(*_):
        global is_handled
        is_handled = True
        if sys.argv[1] == "interrupt":
            raise KeyboardInterrupt
        storage.flush_history()

    signal.signal(signal.SIGALRM, handler)
    with EventStorage("run", sinks=["jsonl"], max_pending_bytes=1 << 16) as storage:
        for _ in range(150):
            still_alive()
            is_handled = False
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(5e-5, 2e-3))
                while not is_handled:
                    tried += 1
                    storage.log({"n": tried, "padding": "x" * 20_000})
                    accepted.append(tried)
            except KeyboardInterrupt:
                storage.flush_history()
            else:
                assert sys.argv[1] != "interrupt", "the interrupt was swallowed"
    print(json.dumps([tried, accepted]))
"""


@pytest.mark.parametrize("reaction", ["interrupt", "flush"])
def test_real_signals_while_the_queue_is_full(script, run, reaction):
    out, _ = script(WATCHDOG + SIGNALS_WHILE_FULL, reaction).finish()
    tried, accepted = json.loads(out)
    rows = json_rows(run)
    assert_written_once(rows, "n", range(1, tried + 1), accepted)
    assert [row["iter"] for row in rows] == list(range(len(rows)))


CTRL_C_IN_CLOSE = """
    import signal, threading, time
    from steptally import EventStorage
    from steptally.sinks import Sink

    closing, pressed = threading.Event(), threading.Event()

    class PressesCtrlC(Sink):
        def encode(self, rows):
            closing.wait()
            if not pressed.is_set():
                pressed.set()
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.2)  # A program that does not wait for its writer is gone by then.
            return b""

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sinks = [PressesCtrlC("keyboard"), "jsonl", "csv", "tensorboard"]
    with EventStorage("run", flush_period=1000, sinks=sinks, writer="thread") as storage:
        for n in range(10_000):
            storage.log({"n": n})
        storage.put("n", 10_000)
        closing.set()
"""


def test_ctrl_c_while_a_thread_writer_closes_keeps_every_row(script, run):
    _, err = script(WATCHDOG + CTRL_C_IN_CLOSE).finish(-signal.SIGINT)
    assert err.splitlines()[-1] == "KeyboardInterrupt"
    assert series(run, "n") == counting(10_001)


async def cancel(opening, once=lambda: True):
    """Like each way to give up, return False if the open was over too soon for that."""
    task = asyncio.create_task(opening)
    await asyncio.sleep(0)
    wait_until(once)  # It blocks the loop, so the task cannot end meanwhile.
    if not task.cancel():
        return False
    with pytest.raises(asyncio.CancelledError):
        await task
    return True


async def cancel_at_once(storage):
    return await cancel(storage.aopen())


async def cancel_late(storage):
    return await cancel(storage.aopen(), once=(storage.output_dir / "history.json").exists)


async def cancel_a_with_block(storage):
    async def enter():
        async with storage:
            entered.set()

    entered = asyncio.Event()
    return await cancel(enter()) and not entered.is_set()


async def time_out(storage):
    try:
        await asyncio.wait_for(storage.aopen(), 1e-9)
    except TimeoutError:
        return True
    return False


async def abandoned(run, give_up):
    for _ in range(10):
        if await give_up(storage := EventStorage(run)):
            return storage
        await storage.aclose()
    pytest.fail("no open could be cancelled")


@pytest.mark.parametrize("give_up", [cancel_at_once, cancel_late, cancel_a_with_block, time_out])
@pytest.mark.parametrize("retry", ["the same storage", "a new storage"])
async def test_a_cancelled_open_can_be_retried_at_once(tmp_path, give_up, retry):
    for attempt in range(3):
        run = tmp_path / f"run{attempt}"
        first = await abandoned(run, give_up)
        async with first if retry == "the same storage" else EventStorage(run) as storage:
            for n in range(3):
                storage.log({"n": n})
                await storage.flush(durable=False)
        assert series(run, "n") == counting(3)


OPENS_WHEN_FREE = """
    import time
    from steptally import EventStorage, StorageBusyError

    while True:
        try:
            with EventStorage("run") as storage:
                storage.log({"n": 0})
            break
        except StorageBusyError:
            time.sleep(0.01)
"""


@pytest.mark.parametrize("give_up", [cancel_at_once, cancel_late])
async def test_a_cancelled_open_with_no_retry_frees_the_directory(script, run, give_up):
    storage = await abandoned(run, give_up)
    await asyncio.to_thread(script(WATCHDOG + OPENS_WHEN_FREE).finish)
    assert not storage.writable
    assert series(run, "n") == counting(1)


TRACED_THREADS = """
    import sys, threading
    from steptally import EventStorage

    def trace(frame, *_):
        frame.f_trace_opcodes = True
        return trace

    def work(key):
        start.wait()
        sys._getframe().f_trace_opcodes = True  # Some versions look at it in `settrace`.
        sys.settrace(trace)
        for n in range(200):
            if sys.argv[1] == "log":
                storage.log({key: n, "text": "x" * n} if n % 2 else {key: n})
            else:
                storage.put(key, n)
                storage.step()

    start = threading.Barrier(6)
    threads = [threading.Thread(target=work, args=(f"thread{n}",)) for n in range(6)]
    with EventStorage("run", sinks=["jsonl"]) as storage:
        sys.setswitchinterval(1e-6)
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        sys.setswitchinterval(5e-3)
    print(storage.iter)
"""


@pytest.mark.parametrize("call", ["log", "put and step"])
def test_threads_under_an_opcode_tracer_write_every_row_once(script, run, call):
    out, err = script(WATCHDOG + TRACED_THREADS, call).finish()
    rows = json_rows(run)
    for thread in range(6):
        assert_written_once(rows, f"thread{thread}", range(200), range(200))
    steps = [row["iter"] for row in rows]
    assert steps == sorted(set(steps))
    assert (int(out), err) == (6 * 200, "")


SETTLED_BY_A_HANDLER = """
    import asyncio, signal
    from steptally import EventStorage
    from steptally.util.background import Promise, wait

    async def main():
        async with EventStorage("run") as storage:
            storage.log({"n": 1})
            await storage.flush(durable=False)  # Its answer comes in a callback of the loop.
            promise = Promise()
            signal.signal(signal.SIGALRM, lambda *_: promise.settle("woken"))
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            print(await wait(promise))

    asyncio.run(main())
"""


def test_a_signal_handler_wakes_a_task_whose_loop_sleeps(script):
    assert script(WATCHDOG + SETTLED_BY_A_HANDLER).finish() == ("woken\n", "")
