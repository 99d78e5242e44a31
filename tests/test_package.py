"""The public surface, and the direction of imports."""

import ast
import graphlib
import inspect
import re

import steptally
from steptally import EventStorage, sinks

from support import TESTS

ROOT = TESTS.parent
# Each layer may import those that it names, and whatever they may import.
MAY_IMPORT = {
    "errors": set(),
    "util": {"errors"},
    "schema": {"util"},
    "core": {"schema"},
    "formats": {"core"},
    "sinks": {"formats"},
    "rundir": {"formats"},
    "alerts": {"schema"},
    "mirror": {"rundir"},
    "writer": {"mirror", "alerts"},
    "storage": {"rundir"},
    "reading": {"mirror"},
    "analysis": {"reading"},
    "as_wandb": set(),
    "web": {"analysis"},
    "cli": {"web", "alerts", "as_wandb"},
    "integrations": {"storage", "reading", "as_wandb"},
}
EXCEPTIONS = {
    # Where no process can be started, the writer runs on a thread of the caller.
    ("steptally.storage.client.launch", "writer"),
    # This file is imported as `wandb`, and is no part of the package.
    ("steptally.as_wandb.stand-in.wandb", "integrations"),
}
SOURCES = {
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "src/steptally").rglob("*.py")
}


def imports_of(module):
    """Those in functions and under TYPE_CHECKING too."""
    nodes = list(ast.walk(ast.parse(SOURCES[module].read_text())))
    names = [
        (n.module, alias.name) for n in nodes if type(n) is ast.ImportFrom for alias in n.names
    ]
    found = {f"{base}.{name}" if f"{base}.{name}" in SOURCES else base for base, name in names}
    found |= {alias.name for n in nodes if type(n) is ast.Import for alias in n.names}
    return found & set(SOURCES)


def public(thing):
    return sorted(name for name in dir(thing) if not name.startswith("_"))


def test_the_public_surface():
    assert " ".join(steptally.__all__) == (
        "COMPILED EventStorage NoStorageError QueueFullError ReadError Run Stats SteptallyError "
        "SteptallyWarning StorageBusyError StorageClosedError WriteError get_event_storage "
        "open_run open_runs read_lined_json read_stats"
    )
    assert " ".join(sinks.__all__) == "Csv Jsonl MindSpore Sink Span TensorBoard"
    assert " ".join(public(EventStorage(None))) == (
        "aclose alert alog aopen aput_artifact checkpoint checkpoint_sync close count drain flush "
        "flush_history flush_sync full_key get_last iter log log_batch name_scope observe open "
        "output_dir put put_artifact put_audio put_histogram put_image put_scalar "
        "put_scalars put_serialized put_tensor put_text put_video "
        "scope stats step stream summary timer update_config writable"
    )


def test_the_reference_names_everything_public():
    pages = [ROOT / "docs/reference/api.md", ROOT / "docs/reference/reading.md"]
    reference = "".join(page.read_text() for page in pages)
    names = [*steptally.__all__, *sinks.__all__, *public(EventStorage(None)), *public(sinks.Sink)]
    names += [*public(steptally.Run), *inspect.signature(EventStorage).parameters]
    assert [name for name in names if not re.search(rf"`[^`\n]*\b{name}\b", reference)] == []


def below(layer):
    return {layer}.union(*map(below, MAY_IMPORT[layer]))


def test_imports_run_downwards():
    upwards = set()
    for module in set(SOURCES) - {"steptally", "steptally.__main__"}:
        layers = {f"{name}.".split(".")[1] for name in imports_of(module)}
        upwards |= {(module, layer) for layer in layers - below(module.split(".")[1])}
    assert upwards == EXCEPTIONS


def test_analysis_neither_prints_nor_catches_warnings():
    for path in (ROOT / "src/steptally/analysis").glob("*.py"):
        source = path.read_text()
        assert not re.search(r"(import|from) (click|rich|warnings|steptally\.cli)\b", source), path


def test_each_large_class_says_what_it_is_for():
    nodes = (node for path in SOURCES.values() for node in ast.walk(ast.parse(path.read_text())))
    large = [n for n in nodes if type(n) is ast.ClassDef and n.end_lineno - n.lineno > 100]
    assert large and [node.name for node in large if not ast.get_docstring(node)] == []


def test_no_imports_go_in_a_circle():
    graphlib.TopologicalSorter({module: imports_of(module) for module in SOURCES}).prepare()
    assert "steptally.storage.stream" in imports_of("steptally.storage.event_storage")


def test_the_c_returns_no_singleton_by_a_macro():
    """Some headers of 3.12 and 3.13 take no reference there, and 3.11 then frees None."""
    sources = sorted((ROOT / "src/steptally/core/c").iterdir())
    assert [path.name for path in sources if "Py_RETURN_" in path.read_text()] == []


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


def test_the_commands_help_loads_no_reader(script):
    out, _ = script("""
        import sys
        from steptally.cli import steptally

        steptally.main(["--help"], standalone_mode=False)
        print({"rich", "steptally.reading", "steptally.formats"} & set(sys.modules))
    """).finish()
    assert out.endswith("until Ctrl-C.\nset()\n")
