import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from steptally import EventStorage

from support import PATIENCE_S, TESTS


@pytest.fixture(scope="session")
def sweep(tmp_path_factory):
    """The example's four runs. No test changes them."""
    top = tmp_path_factory.mktemp("sweep") / "grpo"
    done = subprocess.run(
        [sys.executable, TESTS.parent / "examples/grpo.py", top], capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return top


@pytest.fixture(scope="session")
def ties(tmp_path_factory):
    """Two shards' rollouts with rewards of 0 or 1. All lookups fail at steps 22 to 26."""
    run, random = tmp_path_factory.mktemp("ties") / "job", np.random.default_rng(0)
    for rank in range(2):
        with EventStorage(run, shard=f"rank{rank}", sinks=["jsonl"]) as storage:
            for step in range(40):
                for prompt in np.repeat(range(rank, 32, 2), 8).tolist():
                    task = ["math", "code", "logic", "lookup"][prompt // 8]
                    fails = task == "lookup" and 22 <= step <= 26
                    row = {"prompt_id": prompt, "task": task, "token_ids": [1, 2]}
                    row |= {"reward": float(random.random() < 0.6 and not fails)}
                    storage.stream("rollouts").log(row | {"text": "HTTP 429" if fails else "ok"})
                storage.step()
            storage.alert("Slow", "The sandbox is slow.")
    return run


@pytest.fixture
def stalled(sweep):
    """The name of a run whose slow save was caught. On a busy machine, the monitor may miss one."""
    logs = sorted(sweep.glob("*/_health/history.json"))
    return next(log.parts[-3] for log in logs if "in save_checkpoint" in log.read_text())


@pytest.fixture
def serve():
    """Starts `steptally view`, and returns its address. `serve.last` is its process."""
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "steptally", "view", *map(str, arguments)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        start.last = started[-1]
        return started[-1].stdout.readline().decode().strip()

    yield start
    for process in started:
        process.kill()
        assert process.communicate()[1] == b""


@pytest.fixture(scope="module")
def browser():
    """It lasts for one module, since Playwright keeps an event loop running in this thread."""
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium")):
        assert not os.environ.get("STEPTALLY_TEST_NEEDS_BROWSER")
        pytest.skip("there is no chromium")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as driver:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield driver.chromium.launch(
            executable_path=chromium,
            args=[offline, "--disable-gpu", "--disable-background-networking"],
        )


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport={"width": 1400, "height": 900}), []
    page.set_default_timeout(PATIENCE_S * 1000)
    page.on("pageerror", lambda error: errors.append(error.stack))
    yield page
    page.close()
    assert errors == []
