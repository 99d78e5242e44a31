"""Alerts that leave the machine: real programs, real kills, and a webhook on loopback."""

import signal
import sys
from contextlib import ExitStack

import pytest

from steptally import EventStorage, open_run
from steptally.alerts.limits import BURST
from steptally.cli.guard import CONFIRM_S, Guard
from steptally.reading.status import read_status

from support import contents, descendants, has_ended, kill, wait_until, writer_of
from support.webhook import TOKEN

pytestmark = pytest.mark.slow

WAITS = """
    import sys
    from steptally import EventStorage

    storage = EventStorage("run", shard=sys.argv[1] if sys.argv[1:] else None).open()
    storage.log({"loss": 1.0}, step=41)
    storage.flush_sync()
    print("logged", flush=True)
    sys.stdin.readline()
"""


def waiting(script, *arguments, **env):
    program = script(WAITS, *arguments, env=env)
    program.read_line()
    return program, writer_of(program.pid)


def test_a_kill_is_told_everywhere_and_retried(script, run, hook):
    hook.is_down = True
    program, writer = waiting(script, STEPTALLY_NOTIFY=hook.url)
    program.process.kill()
    _, err = program.finish(-signal.SIGKILL)  # The pipe is free, though the writer still tries.
    assert err.startswith(f"steptally: error: {run}, step 41: The run was killed")
    wait_until(lambda: hook.requests)
    hook.is_down = False
    wait_until(lambda: has_ended(writer))
    (message,) = hook.messages
    assert message["title"] == f"{run.parent.name}/run: The run was killed"
    assert message["message"].startswith(f"{run}, step 41, on ")
    assert [(alert["kind"], alert["step"]) for alert in open_run(run).alerts] == [("killed", 41)]


def test_ranks_that_die_together_send_one_message(script, run, hook):
    ranks = [waiting(script, f"rank{n}", STEPTALLY_NOTIFY=hook.url) for n in range(3)]
    for program, _ in ranks:
        program.process.kill()
    wait_until(lambda: all(has_ended(writer) for _, writer in ranks))
    assert hook.titles() == ["The run was killed"]
    assert {alert["shard"] for alert in open_run(run).alerts} == {"rank0", "rank1", "rank2"}


def test_64_shards_and_what_is_nested_in_them(run, hook, own_writer):
    with pytest.raises(MemoryError), ExitStack() as stack:
        shards = [
            stack.enter_context(EventStorage(run, shard=n, notify=hook.url, sinks="jsonl"))
            for n in range(64)
        ]
        stack.enter_context(EventStorage("eval", notify=hook.url))
        for storage in shards:
            storage.log_batch({"loss": [1.0, float("nan")]})
            storage.alert("Warm-up is over", level="info")
        raise MemoryError
    hook.wait_for(3)
    assert sorted(hook.titles()) == ["The run failed", "Warm-up is over", "loss became NaN"]
    assert len(open_run(run).alerts) == 3 * 64


@pytest.mark.parametrize("writer", ["process", "thread"])
def test_the_last_words_of_a_failing_program_have_no_secret(script, run, hook, writer):
    code = f"""
        import logging, sys
        from steptally import EventStorage
        from steptally.writer import alerts

        alerts.CLOSE_WAIT_S = 60  # A thread ends with its program, however busy the machine is.
        logging.basicConfig(level="INFO")
        url = sys.argv[1]
        storage = EventStorage("run", notify=url, config={{"to": url}}, writer={writer!r}).open()
        storage.update_config({{"also": [url]}})
        storage.alert("About to fail", url)
        raise OSError("no access with token=made-up-value at " + url)
    """
    _, err = script(code, hook.url).finish(1)
    hook.wait_for(2)
    assert sorted(hook.titles()) == ["About to fail", "The run failed"]
    assert "OSError: no access with token=*** at ***" in repr(hook.messages)
    assert "made-up" not in repr(hook.messages) + repr(contents(run))
    assert err.count(TOKEN) == 1  # In Python's own traceback.


@pytest.mark.parametrize(
    "opening",
    [
        "run = wandb.init(dir='run', config=config)",
        "run = EventStorage('run', notify=[], config=config).open()",
    ],
)
def test_the_variables_url_reaches_no_file(script, run, hook, opening):
    code = f"""
        import os
        from steptally import EventStorage
        from steptally.integrations import wandb

        url = os.environ["STEPTALLY_NOTIFY"]
        config = {{"to": url, url: 1}}
        {opening}
        run.alert("Sent to", url)
    """
    url = hook.url.replace("://", "://me:made-up-password@")
    _, err = script(code, env={"STEPTALLY_NOTIFY": url}).finish()
    assert "Sent to: ***" in err and TOKEN not in repr(contents(run))


def test_a_sys_exit_is_told_once_its_code_is_known(script, run, hook):
    program = script(WAITS + "    sys.exit(3)", env={"STEPTALLY_NOTIFY": hook.url})
    program.finish(3)
    assert hook.wait_for(1)["message"].endswith("SystemExit: 3")
    assert [alert["text"] for alert in open_run(run).alerts] == ["SystemExit: 3"]


def test_ctrl_c_sends_nothing(script, run, hook):
    program, writer = waiting(script, "rank0", STEPTALLY_NOTIFY=hook.url)
    program.process.send_signal(signal.SIGINT)
    assert "steptally: " not in program.finish(None)[1]
    wait_until(lambda: has_ended(writer))
    assert (hook.requests, open_run(run).alerts) == (0, [])


def test_a_pool_that_ends_its_workers_sends_nothing(script, run, hook):
    code = """
        import multiprocessing, signal, sys
        from steptally import EventStorage

        def work():
            storage = EventStorage("run", shard="worker").open()
            storage.log_batch({"return": [1, 2]})
            storage.flush_sync()
            print("logged", flush=True)
            signal.pause()

        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(work)
            sys.stdin.readline()
            EventStorage("run", shard="learner", writer="thread").open().close()
    """
    program = script(code, env={"STEPTALLY_NOTIFY": hook.url})
    program.read_line()
    (writer,) = descendants("writer", program.pid)
    assert program.finish()[1] == ""
    wait_until(lambda: has_ended(writer))
    assert (hook.requests, open_run(run).alerts) == (0, [])
    assert [attempt["status"] for attempt in open_run(run).attempts] == ["killed", "finished"]
    assert open_run(run).status == "finished"


def test_a_flood_is_held_back_and_counted(run, hook):
    with EventStorage(run, notify=[hook.url]) as storage:
        for number in range(1000):
            storage.alert(f"Alert {number}")
    hook.wait_for(BURST + 1)
    (last,) = (message for message in hook.messages if "held back" in message["message"])
    assert last["title"].endswith("Alert 999") and f"({999 - BURST} more" in last["message"]
    assert len(open_run(run).alerts) == 1000


def test_a_dead_endpoint_is_said_once_and_holds_up_nothing(run, hook, warned, own_writer):
    hook.is_down = True
    hook.answers.clear()
    with EventStorage(run, notify=hook.url) as storage:
        storage.alert("first")
        storage.alert("second")
        wait_until(lambda: hook.requests >= 2)
        storage.log({"a": 1})
        storage.flush_sync()
        hook.is_down = False
    hook.answers.set()
    hook.wait_for(2)
    (warning,) = warned
    assert "has not taken an alert" in warning and TOKEN not in warning


@pytest.mark.parametrize("url", ["made-up://made-up", "made-up", "json://"])
def test_a_wrong_url_is_refused_before_anything_changes(run, hook, url):
    with EventStorage(run) as storage:
        storage.log({"a": 1})
    with pytest.raises(ValueError, match="URL 2 of 2 is not one") as caught:
        EventStorage(run, notify=[hook.url, url], resume=0).open()
    assert "made-up" not in str(caught.value)
    assert (open_run(run).status, open_run(run).series("a")) == ("finished", ([0], [1]))


def test_a_missing_extra_is_an_error_at_the_open(run, hook, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise.logger", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[notify\]"'):
        EventStorage(run, notify=hook.url, writer="thread").open()


def test_the_guard_tells_once_of_a_run_that_vanishes(script, run, tmp_path):
    with pytest.raises(OSError, match="x"), EventStorage(tmp_path / "old"):
        raise OSError("x")
    told = []
    guard = Guard(tmp_path, lambda origin, alert: told.append((origin.run, *alert[1:4])))
    ranks = [waiting(script, f"rank{n}") for n in range(2)]
    guard.look(0)
    guard.look(1000)
    for program, writer in ranks:
        writer.suspend()
        program.process.kill()
        kill(writer)
        program.process.wait()
    guard.look(2000)
    guard.look(2000 + CONFIRM_S - 1)
    assert told == []
    for now in (2000 + CONFIRM_S, 3000, 4000):
        guard.look(now)
    assert told == [(str(run), read_status(run).step, "error", "The run has vanished")]


def test_the_guard_passes_on_what_a_run_cannot_send(script, tmp_path, hook):
    command = ["from steptally.cli import main; main()", "guard", tmp_path, "--period", 0.05]
    guard = script(*command, "--notify", hook.url)
    assert "guarding" in guard.process.stderr.readline()
    with EventStorage(tmp_path / "online", notify=hook.url) as storage:
        storage.alert("Sent by the run")
    for shard in range(2):
        with pytest.raises(OSError, match="x"), EventStorage(tmp_path / "offline", shard=shard):
            raise OSError("x")
    with EventStorage(tmp_path / "zlast") as storage:
        storage.alert("Last")
    wait_until(lambda: "Last" in hook.titles() and len(hook.messages) >= 3)
    guard.process.send_signal(signal.SIGINT)
    assert TOKEN not in guard.finish(130)[1]
    assert sorted(hook.titles()) == ["Last", "Sent by the run", "The run failed"]
    _, err = script(*command, "--notify", "made-up://made-up").finish(2)
    assert "not one that apprise can use" in err and "made-up" not in err
