"""Runs the scenarios in with_ray/, each file in a network namespace that has only loopback."""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from support import TESTS

SCENARIOS = Path(__file__).with_name("with_ray")
LOOPBACK = SCENARIOS / "loopback.py"


@pytest.fixture(scope="module")
def isolated_python():
    command = ["unshare", "-n" if os.geteuid() == 0 else "-rn", sys.executable, str(LOOPBACK)]
    if not shutil.which("unshare") or subprocess.run([*command, "-c", ""]).returncode:
        pytest.skip("Ray is only started in a network namespace, and `unshare` cannot make one")
    return command


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("scenarios", ["tuning", "two_nodes", "as_wandb"])
def test_scenarios(scenarios, isolated_python, tmp_path):
    """RAY_SCENARIO_OPTIONS holds more options for the inner pytest, such as `-k restore`."""
    environment = runpy.run_path(str(LOOPBACK))["environment"](tmp_path)
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (TESTS, SCENARIOS)))
    # Ray's workers import the scenarios by their plain module names.
    options = ["--import-mode=prepend", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 't'}"]
    options += shlex.split(os.environ.get("RAY_SCENARIO_OPTIONS", ""))
    command = [*isolated_python, "-m", "pytest", *options, str(SCENARIOS / f"{scenarios}.py")]
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            assert process.wait() == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 9)


@pytest.mark.timeout(600)
def test_verl(isolated_python, tmp_path):
    """No extra has verl: `make test-integrations` installs it without its dependencies."""
    test_scenarios("verl_tracking", isolated_python, tmp_path)
