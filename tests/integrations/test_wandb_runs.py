"""The wandb layer's runs: their directories, lives, configs, and `install`."""

import argparse
import copy
import json
import pickle
import shutil
from pathlib import Path

import pytest

from integrations.pages import examples, hparams, rows_of
from steptally import get_event_storage, open_run, open_runs, read_stats
from steptally.integrations import wandb

from support import TESTS, contents

pytestmark = pytest.mark.usefixtures("wandb_here")

IMPORT = "from steptally.integrations import wandb"


def train(steps=2, **options):
    with wandb.init(**options) as run:
        for _ in range(steps):
            wandb.log({"loss": float(run.step)})
    return run


def steps_of(run):
    return read_stats(run.dir, "loss")[0]


def test_the_directory_and_the_environment(tmp_path, monkeypatch):
    run = train()
    assert run.sync_dir == f"{tmp_path}/runs/uncategorized/{run.id}" and len(run.id) == 8
    variables = {"DIR": "out", "PROJECT": "p", "NAME": "n", "RUN_ID": "i", "TAGS": "a,b"}
    for name, value in (variables | {"ENTITY": "us", "RESUME": "allow"}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    run = train()
    assert (run.sync_dir, run.path, run.tags) == (f"{tmp_path}/out/p/n", "us/p/i", ("a", "b"))
    assert steps_of(train()) == [0, 1, 2, 3]

    with wandb.init(project="q", settings=wandb.Settings(run_name="m", https_proxy="")) as run:
        run.name, run.notes = "renamed", "better"
        run.tags += ("c",)
    record = json.loads((tmp_path / "out/q/m/wandb.json").read_text())
    assert [record[key] for key in ("name", "notes", "tags")] == ["renamed", "better", list("abc")]


def test_no_run_appends_to_another_by_accident(tmp_path):
    (tmp_path / "runs/p/n").mkdir(parents=True)
    runs = [train(project="p", name="n", id="same") for _ in range(2)]
    runs += [train(project="p", name="n", id="other", resume="allow")]
    runs += [train(project="p", name="n", resume=resume) for resume in ("allow", "auto", "auto")]
    assert [Path(run.sync_dir).name for run in runs] == [f"n-{number}" for number in range(2, 8)]
    assert [steps_of(run) for run in runs] == [[0, 1]] * 6
    assert train(project="p", id="same", resume="must").dir == runs[1].dir


@pytest.mark.parametrize("text", ["../up", "/abs", "..", ".hidden", "s3:", "a\0b", "é" * 300, "*"])
def test_any_text_is_a_name_and_stays_inside(tmp_path, text):
    train(project=text, name=text, id="a")
    run = train(project=text, id="a", resume="must")
    assert (run.name, run.project, steps_of(run)) == (text, text, [0, 1, 2, 3])
    assert [found.path.absolute() for found in open_runs("runs")] == [Path(run.sync_dir)]
    assert Path(run.sync_dir).resolve().parents[1] == tmp_path / "runs"


def test_resume_modes():
    for options in ({"resume": "must"}, {"resume": "mus"}, {"resume_from": "a?_step=1"}):
        with pytest.raises(wandb.errors.UsageError):
            wandb.init(id="a", **options)
    first = train(id="a", name="first", resume="never", config={"lr": 1, "hub_token": "x"})
    with pytest.raises(wandb.UsageError, match="never"):
        wandb.init(id="a", resume="never")
    with wandb.init(id="a", resume="allow", config={"epochs": 3}) as run:
        assert (run.dir, run.name, run.resumed, run.step) == (first.dir, "first", True, 2)
        assert run.config.lr == 1
        run.config.hub_token = "x"  # The run had it masked, which is no change.
        train(0, id="a", resume="allow", name="second", reinit="create_new")
    assert open_run(run.dir).config == {"lr": 1, "hub_token": "***", "epochs": 3}
    assert train(id="a", resume="must").name == "first"


def test_auto_resumes_only_its_own_crashed_run():
    crashed = wandb.init(name="a", resume="auto")
    wandb.log({"loss": 0.0})
    wandb.finish(exit_code=1)
    assert not train(name="b", resume=True).resumed
    assert train(name="a", resume=True).id == crashed.id
    assert steps_of(crashed) == [0, 1, 2]
    assert not train(name="a", resume=True).resumed


def test_forking_and_rewinding():
    parent = train(5, id="a")
    before = contents(Path(parent.sync_dir))
    fork = train(fork_from="a?_step=1", name="fork")
    assert steps_of(fork) == [0, 1, 2, 3] and fork.id != "a"
    assert contents(Path(parent.sync_dir)) == before
    assert train(0, resume_from="a?_step=2").dir == parent.dir
    assert steps_of(parent) == [0, 1, 2] and open_run(parent.dir).summary == {"loss": 2}


def test_branching_and_the_config_from_the_environment(tmp_path, monkeypatch):
    (tmp_path / "config-defaults.yaml").write_text("wandb_version: 1\na: {value: 1}\nb: {value: 1}")
    (tmp_path / "more.yaml").write_text("b: {value: 2}\nc: {value: 2}")
    monkeypatch.setenv("WANDB_CONFIG_PATHS", "more.yaml")
    parent = train(5, id="a", config={"c": 3})
    assert open_run(parent.dir).config == {"a": 1, "b": 2, "c": 3}
    monkeypatch.setenv("WANDB_FORK_FROM", "a?_step=0")
    assert steps_of(train(1)) == [0, 1] and len(steps_of(parent)) == 5
    monkeypatch.delenv("WANDB_FORK_FROM")
    monkeypatch.setenv("WANDB_RESUME_FROM", "a?_step=2")
    assert train(1).id == "a" and steps_of(parent) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "options",
    [{"id": "old", "resume": "must"}, {"resume_from": "old?_step=2"}, {"fork_from": "old?_step=2"}],
)
def test_a_run_of_the_released_layer_opens_whole_and_resumes(tmp_path, options):
    old = open_run(shutil.copytree(TESTS / "fixtures/format-1-wandb", tmp_path / "runs/p/old"))
    summary = {"lr": "chosen", "test": 0.7, "epoch": 2, "acc": {"max": 0.75}, "loss": 1}
    assert (old.summary, old.config, old.streams) == (summary, {"lr": 0.1, "seed": 1}, ["samples"])
    with wandb.init(project="p", **options) as run:
        assert run.step == 3 and Path(run.dir, "model.txt").read_text() == "weights"
        wandb.log({"acc": 0.5, "loss": 0})
    with wandb.init(project="p", id=run.id, resume="must"):
        pass
    assert open_run(run.dir).summary == summary | {"loss": 0}
    assert rows_of(run.dir)[3:] == [{"iter": 3, "acc": 0.5, "loss": 0, "epoch": 2}]


def test_a_rewind_takes_what_was_assigned_at_later_steps():
    with wandb.init(id="a"):
        for step in (100, 200):
            wandb.log({"loss": 1}, step=step)
            wandb.summary["best_step"] = step
    assert train(0, resume_from="a?_step=100").summary["best_step"] == 100


def test_a_killed_run_keeps_its_committed_rows_and_resumes_itself(script):
    script(f"""
        import os
        {IMPORT}

        wandb.init(name="a", resume="auto")
        wandb.log({{"loss": 0.0}}, step=4, commit=True)
        os.kill(os.getpid(), 9)
    """).finish(-9)
    assert steps_of(train(name="a", resume="auto")) == [4, 5, 6]


def test_the_globals_and_reinit(warned):
    early_log = wandb.log
    for use in (lambda: wandb.log({}), lambda: wandb.config.lr, lambda: wandb.summary["a"]):
        with pytest.raises(wandb.Error, match="init"):
            use()
    first = wandb.init()
    assert (wandb.run, wandb.config, wandb.summary) == (first, first.config, first.summary)
    assert wandb.init() is first and "unfinished" in warned.pop()
    with wandb.init(reinit="create_new") as beside:
        early_log({"loss": 1})
    assert wandb.run is first and steps_of(beside) == []

    second = wandb.init(reinit=True)
    assert wandb.run is second and steps_of(first) == [0]
    with pytest.raises(wandb.UsageError, match="finished"):
        first.log({"loss": 2}, step=9)
    first.finish(exit_code=1)
    wandb.finish(exit_code=1)
    wandb.finish()
    assert wandb.run is None
    with pytest.raises(KeyError), wandb.init() as third:
        raise KeyError
    statuses = [open_run(run.dir).status for run in (first, second, third)]
    assert statuses == ["finished", "failed", "failed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [
        ("work()", 0, "finished"),
        ("work(); 1 / 0", 1, "failed"),
        ("work(); raise KeyboardInterrupt", None, "interrupted"),
        ("work(); os.fork() or sys.exit(); os.wait()", 0, "finished"),
        ("multiprocessing.get_context('fork').Process(target=work).start()", 0, "finished"),
    ],
)
def test_a_script_that_never_finishes_loses_nothing(script, tmp_path, ending, code, status):
    _, err = script(f"""
        import multiprocessing, os, sys
        {IMPORT}

        def work():
            wandb.init(name="a")
            wandb.log({{"loss": 1}}, step=3)
            wandb.log({{"acc": 2}}, commit=False)

        {ending}
    """).finish(code)
    run = tmp_path / "runs/uncategorized/a"
    assert rows_of(run) == [{"iter": 3, "loss": 1, "acc": 2}] and "Warning" not in err
    assert (open_run(run).status, open_run(run).summary) == (status, {"loss": 1, "acc": 2})


def test_disabled_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with wandb.init(id="a", resume="must", config={"lr": 1}, sync_tensorboard=True) as run:
        wandb.define_metric("loss", step_metric="epoch", summary="min")
        wandb.log({"loss": 1, "t": wandb.Table(["a"], [[1]]), "page": wandb.Html("<p>")})
        wandb.alert("title", "text")
        assert (run.name, run.config.lr, run.summary["loss"]) == ("dummy-a", 1, {"min": 1})
    assert list(tmp_path.iterdir()) == []


def test_an_init_after_a_disabled_one_is_real():
    silent = wandb.init(mode="disabled")
    silent.log({"loss": 1})
    with wandb.init() as run:
        assert get_event_storage().writable
        for each in (silent, wandb):
            each.log({"loss": 1})
    assert steps_of(run) == [0] and not run.disabled
    assert pickle.loads(pickle.dumps(silent)) is silent


def test_tensorboard_gets_the_config_as_it_is_at_the_first_row():
    with wandb.init(config={"lr": 1}) as run:
        wandb.config.update({"seed": 2})
        wandb.log({"loss": 1})
    assert hparams(run.sync_dir) == {"lr": 1, "seed": 2}


def test_a_run_without_rows_resumes_at_its_first_step():
    train(0, id="a", config={"lr": 1})
    assert steps_of(train(id="a", resume="must")) == [0, 1]


def test_the_config(tmp_path):
    given = argparse.Namespace(lr=0.1, layers=(1, 2), skipped=1, nan=float("nan"))
    with wandb.init(config=given, config_exclude_keys=["skipped"]) as run:
        config = wandb.config
        config.update({"layers": [1, 2], "nan": float("nan"), "device": Path("cpu")})
        config.setdefaults({"lr": 9, "seed": 1})
        config.batch = 8
        for change in (lambda: setattr(config, "lr", 1), lambda: config.update({"n": 1, "lr": 1})):
            with pytest.raises(wandb.sdk.lib.config_util.ConfigError):
                change()
        config.update({"lr": 0.2}, allow_val_change=True)
        assert (config.lr, config["device"], config.get("n")) == (0.2, Path("cpu"), None)
        assert not hasattr(config, "skipped")
        pickle.loads(pickle.dumps(config)).other = 1
        assert copy.deepcopy(config).batch == 8 and copy.deepcopy(run) is run
    stored = open_run(run.dir).config
    assert stored.pop("nan") != 0
    assert stored == {"lr": 0.2, "layers": [1, 2], "device": "cpu", "seed": 1, "batch": 8}

    (tmp_path / "c.yaml").write_text("a: 1\nb: {desc: x, value: 2}")
    assert train(config="c.yaml").config.as_dict() == {"a": 1, "b": 2}


def test_alerts(capsys):
    with wandb.init() as run:
        for step in range(2):
            wandb.alert("nan", "loss", level=wandb.AlertLevel.ERROR)
            wandb.alert("slow", "disk", wait_duration=0)
            wandb.log({"step": step})
    rows = open_run(run.dir).stream("_alerts").rows()
    found = [(row["_root_iter"], row["level"], row["title"]) for row in rows]
    assert found == [(0, "error", "nan"), (0, "info", "slow"), (1, "info", "slow")]
    assert [(a["step"], a["level"], a["title"]) for a in open_run(run.dir).alerts] == found
    assert capsys.readouterr().err.count("nan: loss") == 1


@pytest.mark.parametrize("name", ["agent", "sweep", "Api", "link_model", "JoinedTable"])
def test_what_needs_a_server_raises(name):
    with pytest.raises(wandb.UsageError, match=f"{name} needs wandb's server"):
        getattr(wandb, name)("made-up")


def test_nothing_opens_a_connection(script):
    _, err = script(f"""
        import sys, warnings
        sys.addaudithook(lambda name, _: name.startswith(("socket.connect", "socket.get"))
                         and name != "socket.gethostname" and print("network", file=sys.stderr))
        warnings.simplefilter("always")
        {IMPORT}
        assert not {{"numpy", "torch", "matplotlib", "steptally.reading"}} & set(sys.modules)

        for _ in range(2):
            assert wandb.api.api_key and wandb.login(key="made-up")
            run = wandb.init(reinit=True, save_code=True, config={{"lr": 1}})
            wandb.log_artifact(__file__, "code").wait()
            wandb.log({{"loss": 1}})
            assert dict(run.summary) == {{"loss": 1}} and run.url is None
            assert run.config_static.lr == 1 and not run._is_finished
        wandb.join()
        assert run._is_finished
    """).finish()
    assert "Warning" not in err and "network" not in err


@pytest.mark.parametrize("is_installed", [False, True])
def test_install(script, tmp_path, is_installed):
    if is_installed:
        (tmp_path / "wandb/proto").mkdir(parents=True)
        (tmp_path / "wandb/__init__.py").write_text("raise SystemExit('the real one')")
        (tmp_path / "wandb/proto/__init__.py").touch()
    script("""
        import importlib.metadata, importlib.util
        from steptally.integrations import wandb as ours

        ours.install()
        ours.install()
        import wandb, wandb.errors, wandb.sdk.lib.runid
        from wandb.sdk.lib.config_util import ConfigError
        from wandb.sdk.wandb_run import Run

        assert wandb is ours and issubclass(ConfigError, wandb.errors.Error)
        assert importlib.util.find_spec("wandb") and importlib.util.find_spec("wandb.sdk.lib")
        assert importlib.util.find_spec("wandb.proto") is None
        assert importlib.metadata.version("wandb") == wandb.__version__
        assert importlib.metadata.version("orjson") != wandb.__version__
        assert wandb.init(id=wandb.util.generate_id()) is wandb.run and isinstance(wandb.run, Run)
    """).finish()


def test_install_comes_before_the_real_one(script, tmp_path):
    (tmp_path / "wandb.py").touch()
    _, err = script(f"import wandb; {IMPORT}; wandb.install()").finish(1)
    assert "imported already" in err


def test_the_examples(script):
    _, err = script("".join(examples("wandb.md"))).finish()
    assert "Warning" not in err


@pytest.mark.parametrize("is_in_environment", [False, True])
def test_a_run_keeps_the_sinks_that_it_was_given(monkeypatch, is_in_environment):
    def log(**options):
        with wandb.init(**options) as run:
            run.log({"loss": run.step, "samples": wandb.Table(["n"], [[run.step]])})
        return Path(run.sync_dir)

    with monkeypatch.context() as patch:
        patch.setenv("STEPTALLY_WANDB_SINKS", "jsonl.zst,tensorboard" if is_in_environment else "")
        log(id="a", sinks=None if is_in_environment else ["jsonl.zst", "tensorboard"])
    log(id="a", resume="must")
    log(id="a", mode="shared", x_primary=False)
    first, fork = log(resume_from="a?_step=0"), log(fork_from="a?_step=0")
    for directory in (first, fork):
        logs = [path for path in directory.rglob("history.*") if ".steptally" not in str(path)]
        assert {path.name for path in logs} == {"history.json.zst"}
        assert not list(directory.rglob("*.csv"))
        run = open_run(directory)
        assert run.series("loss")[1] == run.stream("samples").series("n")[1] == [0, 1]


def test_an_unknown_sink_is_refused_before_a_run_is_made():
    with pytest.raises(ValueError, match=r"a sink's name must be one of .*'zstd'"):
        wandb.init(sinks="zstd")
    assert not Path("runs").exists()
