"""Runs whose launcher hides how they ended."""

import os
import signal
import sys

import pytest

from steptally import open_run, open_runs

from support import wait_until

LOCAL = {"WANDB_MODE": "offline", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

SPAWNED = """
    import signal, sys, time
    import torch.multiprocessing
    from steptally import EventStorage

    def train(storage):
        storage.log({"loss": 1.0})
        if sys.argv[2] == "raises":
            raise ValueError("no data")
        if sys.argv[2] == "exits":
            sys.exit(0)
        if sys.argv[2] == "waits":
            print("logged", flush=True)
            while True:
                time.sleep(0.01)

    def worker(rank):
        if sys.argv[1] == "with":
            with EventStorage("run") as storage:
                train(storage)
        else:
            train(EventStorage("run").open())

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    torch.multiprocessing.start_processes(worker, start_method="fork")
"""


def outcome(run):
    found = open_run(run)
    return found.status, [alert["kind"] for alert in found.alerts]


@pytest.mark.parametrize("opening", ["with", "never closed"])
@pytest.mark.parametrize(
    ("end", "expected"),
    [
        (lambda pid: os.kill(pid, signal.SIGKILL), ("killed", ["killed"])),
        (lambda pid: os.killpg(pid, signal.SIGINT), ("interrupted", [])),
    ],
    ids=["its parent is killed", "Ctrl-C"],
)
def test_a_torch_worker_that_is_stopped(script, run, opening, end, expected):
    program = script(SPAWNED, opening, "waits")
    program.read_line()
    end(program.pid)
    program.finish(None)
    wait_until(lambda: open_run(run).status != "running")
    assert outcome(run) == expected


@pytest.mark.parametrize("end", ["returns", "exits"])
def test_a_torch_worker_that_ends_well_and_never_closes(script, run, end):
    script(SPAWNED, "never closed", end).finish()
    assert outcome(run) == ("finished", [])


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="Python keeps only the exit code")
def test_a_torch_workers_alert_names_its_own_error(script, run):
    script(SPAWNED, "never closed", "raises").finish(1)
    (alert,) = open_run(run).alerts
    assert alert["text"].startswith("ValueError: no data")


def test_lightning_in_a_worker_whose_parent_is_killed(script, tmp_path):
    code = """
        import os, signal, time
        import lightning
        from lightning.pytorch.demos.boring_classes import BoringModel
        from steptally.integrations.lightning import SteptallyLogger

        class Model(BoringModel):
            def on_train_batch_end(self, *_):
                os.kill(os.getppid(), signal.SIGTERM)
                time.sleep(60)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        logger = SteptallyLogger(".", None, "v")
        lightning.Trainer(logger=logger, strategy="ddp_fork", accelerator="cpu").fit(Model())
    """
    script(code, env=LOCAL).finish(-signal.SIGTERM)
    assert outcome(tmp_path / "v") == ("killed", ["killed"])


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("signal.raise_signal(signal.SIGTERM)", ("killed", ["killed"])),
        ("raise KeyboardInterrupt", ("interrupted", [])),
        ("raise ValueError", ("failed", ["failed"])),
        ("exit()", ("finished", [])),
    ],
)
def test_lightning_exits_under_the_wandb_layer(script, tmp_path, stop, expected):
    code = f"""
        import signal
        import lightning
        from lightning.pytorch.demos.boring_classes import BoringModel
        from lightning.pytorch.loggers import WandbLogger

        class Model(BoringModel):
            def on_train_batch_end(self, *_):
                {stop}

        try:
            lightning.Trainer(logger=WandbLogger(save_dir="runs"), accelerator="cpu").fit(Model())
        except Exception:
            exit(1)  # As Hydra does.
    """
    script(code, prefix=[sys.executable, "-m", "steptally", "as-wandb"], env=LOCAL).finish(None)
    (run,) = open_runs(tmp_path / "runs")
    assert outcome(run.path) == expected
