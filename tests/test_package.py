"""The public surface, the direction of imports, and installing the package."""

import ast
import inspect
import re
import shutil
import subprocess
import sys

import pytest

import steptally
from steptally import EventStorage, sinks

from support import TESTS, json_rows

ROOT = TESTS.parent
MAY_IMPORT = {
    "channel": set(),
    "sinks": set(),
    "reading": {"sinks"},
    "writer": {"channel", "sinks"},
    "storage": {"channel", "sinks"},
    "cli": {"reading", "sinks"},
    "integrations": {"storage", "reading", "sinks", "channel"},
}


def public(thing):
    return sorted(name for name in dir(thing) if not name.startswith("_"))


def test_the_public_surface():
    assert " ".join(steptally.__all__) == (
        "COMPILED EventStorage NoStorageError QueueFullError ReadError Run Stats SteptallyError "
        "SteptallyWarning StorageBusyError StorageClosedError WriteError get_event_storage "
        "open_run read_lined_json read_stats"
    )
    assert " ".join(sinks.__all__) == "Csv Jsonl MindSpore Sink Span TensorBoard"
    assert " ".join(public(EventStorage(None))) == (
        "aclose aopen aput_artifact checkpoint checkpoint_sync close count drain flush "
        "flush_history full_key get_last iter log log_batch name_scope observe open output_dir put "
        "put_artifact put_histogram put_image put_scalar put_scalars put_serialized put_tensor "
        "put_text scope stats step stream timer writable"
    )


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text()
    names = [*steptally.__all__, *sinks.__all__, *public(EventStorage(None)), *public(sinks.Sink)]
    names += [*public(steptally.Run), *inspect.signature(EventStorage).parameters]
    assert [name for name in names if not re.search(rf"`[^`\n]*\b{name}\b", reference)] == []


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_imports_run_downwards(layer):
    for path in (ROOT / "src/steptally" / layer).rglob("*.py"):
        nodes = ast.parse(path.read_text()).body
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        layers = {name.split(".")[1] for name in modules if name.startswith("steptally.")}
        assert layers & set(MAY_IMPORT) <= MAY_IMPORT[layer] | {layer}, path


def test_logging_loads_nothing_heavy(script):
    out, _ = script("""
        import sys
        from steptally import EventStorage

        with EventStorage("run") as storage:
            storage.log({"a": 1.0})
        heavy = {"numpy", "anyio", "asyncio", "click", "steptally.writer", "steptally.reading"}
        print(heavy & set(sys.modules))
    """).finish()
    assert out == "set()\n"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_the_readmes_example(tmp_path, source):
    def call(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-build-isolation"]
    if source == "wheel":
        call(*pip, "wheel", *offline, str(ROOT))
        (package,) = tmp_path.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        package = f"git+file://{ROOT}"
    else:
        pytest.skip("this is not a git checkout")
    call(*pip, "install", *offline, "--target=site", str(package))
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    code = f"import sys; sys.path.insert(0, 'site')\n{example}\nprint(sys.modules['steptally'])"
    assert f"{tmp_path}/site/steptally" in call(sys.executable, "-c", code)
    assert (tmp_path / "site/steptally/py.typed").exists()
    assert len(json_rows(tmp_path / "runs/first")) == 1000
