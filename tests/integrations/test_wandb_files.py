"""What a script hands the wandb layer as files: `run.dir`, `save` and artifacts."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from steptally import get_event_storage, open_run, open_runs
from steptally.integrations import wandb

pytestmark = pytest.mark.usefixtures("wandb_here")


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def texts(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_no_file_of_the_script_replaces_one_of_the_runs(warned):
    own = {"config.json": '{"a": 1}', "history.json": '{"step": 1}', "wandb.json": "{}"}
    own |= {"progress.csv": "step,a\n1,2\n", "eval/progress.csv": "step,a\n1,2\n"}
    with wandb.init(id="a", config={"lr": 0.1}) as run:
        wandb.log({"loss": 1})
        get_event_storage().flush_sync()
        for name, text in own.items():
            write(Path(run.dir, name), text)
            wandb.save(write(name, text))
        wandb.log_artifact("eval", "results")
    with wandb.init(id="a", resume="must"):
        wandb.log({"loss": 2})
    (found,) = open_runs("runs")
    assert (found.config, found.series("loss")) == ({"lr": 0.1}, ([0, 1], [1, 2]))
    assert texts(run.dir) == own and not warned


def test_save_and_restore(tmp_path):
    with wandb.init(id="a", project="p") as run:
        assert wandb.save(write("out/now.txt", "first"), policy="now") == [f"{run.dir}/out/now.txt"]
        wandb.save("out/*.pt", base_path="out")
        wandb.save(tmp_path / write("deep/er/live[1].txt", "first"))
        assert texts(run.dir) == {"out/now.txt": "first", "er/live[1].txt": "first"}
        for name in ("out/now.txt", "out/late.pt", "deep/er/live[1].txt"):
            write(name, "the second")
        with pytest.raises(ValueError, match="base_path"):
            wandb.save("../outside")
    expected = {"out/now.txt": "first", "er/live[1].txt": "the second", "late.pt": "the second"}
    assert texts(run.dir) == expected

    with wandb.restore("late.pt", "us/p/a", root="back") as file:
        assert (file.read(), file.name) == ("the second", "back/late.pt")
    with wandb.init(project="p"):
        with wandb.restore("out/now.txt", run_path="a") as file:
            assert file.read() == "first"
        with pytest.raises(ValueError, match=r"has saved the file 'none\.pt'"):
            wandb.restore("none.pt")


def test_an_artifact_is_kept_and_found_by_a_later_run():
    with wandb.init(project="p") as run:
        artifact = wandb.Artifact("model", "model", metadata={"acc": 0.5, "api_key": "made-up"})
        artifact.add_file(write("scratch/weights", "first"), name="a/weights")
        artifact.add_dir("scratch")
        shutil.rmtree("scratch")
        with artifact.new_file("notes.txt") as file:
            file.write("notes")
        artifact["scores"] = wandb.Table(["n", "page"], [[np.arange(2), wandb.Html("<p>")]])
        assert run.log_artifact(artifact, aliases=["best"]).wait().name == "model:v0"
        with pytest.raises(wandb.UsageError, match="is logged"):
            artifact.new_file("late")
    with wandb.init(project="p"):
        wandb.log_model(write("second.pt", "second"), "model")
        assert Path(wandb.use_model("model:latest")).read_text() == "second"
    with wandb.init(project="other"):
        best = wandb.use_artifact("us/p/model:best", type="model")
        ((numbers, page),) = best.get("scores").data
        found = texts(best.download())
        assert json.loads(found.pop("scores.table.json"))["columns"] == ["n", "page"]
        assert found == {
            "a/weights": "first",
            "weights": "first",
            "notes.txt": "notes",
            page: "<p>",
        }
        assert (best.version, best.metadata, numbers) == (
            "v0",
            {"acc": 0.5, "api_key": "***"},
            [0, 1],
        )
        best.aliases.append("shipped")
        best.save()
        assert wandb.use_artifact("p/model:shipped").version == "v0"
        for missing in ("model", "p/model:v2", "p/data:latest"):
            with pytest.raises(wandb.CommError, match="has the artifact"):
                wandb.use_artifact(missing)


@pytest.mark.parametrize("name", ["model-a/b", "a/b/c/d", "lr:0.1", "../up", "/a:b/c:", "s3://a"])
def test_an_artifact_with_slashes_or_colons_in_its_name_is_found(name):
    def found(wanted):
        return Path(wandb.use_model(wanted)).read_text()

    with wandb.init(project="p"):
        first = wandb.log_artifact(write("model.pt", "first"), name, "model", ["best"])
        wandb.log_model(write("model.pt", "second"), name)
        assert wandb.use_artifact(first.name).name == first.name == f"{name}:v0"
        assert [found(name), found(f"{name}:latest")] == ["second", "second"]
    with wandb.init(project="other"):
        assert [found(f"us/p/{name}:best"), found(f"p/{name}")] == ["first", "second"]
        for missing in (name, f"p/{name}:v2"):
            with pytest.raises(wandb.CommError, match="has the artifact"):
                wandb.use_artifact(missing)


def test_artifacts_whose_names_can_be_read_in_two_ways_are_all_found():
    with wandb.init(project="a"):
        wandb.log_model(write("model.pt", "of the project a"), "b")
    with wandb.init(project="p"):
        for name in ("a/b", "m:v0", "m"):
            wandb.log_model(write("model.pt", name), name)
        wanted = ["a/b", "us/a/b", "m:v0", "m:v0:v0"]
        found = [Path(wandb.use_model(each)).read_text() for each in wanted]
    assert found == ["a/b", "of the project a", "m", "m:v0"]


def test_what_an_artifact_cannot_take_or_give_raises():
    artifact = wandb.Artifact("../data", "dataset")
    for name in ("../up", "/abs"):
        with pytest.raises(ValueError, match="leave"):
            artifact.new_file(name)
    with pytest.raises(ValueError, match="not a file"):
        artifact.add_file("missing")
    artifact.add_reference("s3://made-up/data")
    with wandb.init() as run:
        artifact.save()
    with pytest.raises(wandb.CommError, match="s3://made-up/data"):
        artifact.download()
    assert len(list(Path(run.sync_dir).glob("artifacts/*/v0.json"))) == 1


def test_a_rewind_takes_later_artifacts_and_leaves_saved_files():
    with wandb.init(id="a"):
        for step in range(3):
            wandb.log({"loss": 1})
            wandb.log_model(write("model.pt", str(step)), "model")
            wandb.save("model.pt")
    with wandb.init(resume_from="a?_step=1") as run:
        assert Path(wandb.use_model("model")).read_text() == "1"
    assert texts(run.dir) == {"model.pt": "2"}
    assert texts(f"{run.sync_dir}/.steptally/rewound/0001/artifacts/model/v2") == {"model.pt": "2"}


def test_log_code():
    for name in ("train.py", "lib/model.py", "data.txt", ".git/a.py", "env/pyvenv.cfg", "env/b.py"):
        write(name, "")
    with wandb.init() as run:
        assert [file.name for file in run.log_code().files()] == ["lib/model.py", "train.py"]
        chosen = run.log_code(include_fn=lambda path: path.endswith(".txt"))
        assert (chosen.version, [file.name for file in chosen.files()]) == ("v1", ["data.txt"])
    assert open_run(run.dir).status == "finished"


@pytest.mark.parametrize("pattern", ["*", ".", "**/*.txt"])
def test_saving_everything_copies_no_earlier_run(pattern):
    write("model.txt", "weights")
    for _ in range(2):
        with wandb.init() as run:
            wandb.log({"loss": 1})
            wandb.save(pattern)
        assert texts(run.dir) == {"model.txt": "weights"}
    with wandb.init() as last:
        wandb.save(f"{run.dir}/model.txt")
    assert texts(last.dir) == {"files/model.txt": "weights"}


def test_a_file_that_cannot_be_saved_at_the_end_does_not_stop_finish(warned):
    with wandb.init() as run:
        wandb.save("*.pt")
        wandb.log({"loss": 1})
        write("a\\b.pt", "weights")
    assert open_run(run.dir).status == "finished" and "b.pt" in warned.pop()
