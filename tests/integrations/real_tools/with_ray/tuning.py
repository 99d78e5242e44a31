"""Real Tune experiments. Ray's own loggers and readers are the judges."""

import json
import math
import os
import pickle
import signal
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.fs
import pytest
from integrations.pages import board, hparams, run_examples, scalars, shown
from loopback import ray_cluster
from moto.server import ThreadedMotoServer
from ray import cloudpickle, tune
from ray.train._internal.session import _TrainingResult
from ray.train._internal.storage import StorageContext
from ray.tune import logger as theirs
from ray.tune.experiment import Trial

from steptally import get_event_storage, open_run
from steptally.errors import NoStorageError
from steptally.integrations.ray import CSVLoggerCallback, tune_callbacks

from support import csv_rows, descendants


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ray_cluster({"num_cpus": 2}):
        yield


def tuner(trainable, where, callbacks, space=None, **run_options):
    config = tune.RunConfig(
        name="sweep", storage_path=str(where), callbacks=callbacks, verbose=0, **run_options
    )
    return tune.Tuner(trainable, param_space=space or {}, run_config=config)


class Odd:
    def __repr__(self):
        return "odd"


def varied(config):
    for step, loss in enumerate([0.5, math.nan, math.inf]):
        late = {"late": 7} if step == 2 else {}
        tune.report(
            {"loss": loss, "iter": step, "eval": {"top 1": np.float32(step), 5: "five"}, **late}
            | {"spread": [1.0, 2.0], "odd": Odd(), "note": '-a,"b"\nc', "no": None}
            | {"frame": np.zeros((3, 4, 5), np.uint8)}
        )


def test_files_match_those_of_rays_own_loggers(tmp_path):
    space = {"lr": tune.grid_search([0.1]), "net": {"act": Odd(), "width": np.int64(3)}}
    (ours,) = tuner(varied, tmp_path / "a", tune_callbacks(), space).fit()
    (rays,) = tuner(varied, tmp_path / "b", [], space).fit()
    our_dir, ray_dir = Path(ours.path), Path(rays.path)

    assert len(list(our_dir.glob("*tfevents*"))) == 1  # Ray's own loggers were left out.
    assert (our_dir / "params.json").read_text() == (ray_dir / "params.json").read_text()
    assert pickle.loads((our_dir / "params.pkl").read_bytes())["lr"] == 0.1
    same = ["loss", "iter", "eval/top 1", "eval/5", "late", "spread", "odd", "note", "config/lr"]
    assert set(ours.metrics_dataframe) == set(rays.metrics_dataframe)
    pd.testing.assert_frame_equal(ours.metrics_dataframe[same], rays.metrics_dataframe[same])
    assert len(tune.Result.from_path(ours.path).metrics_dataframe) == 3

    our_table, ray_table = (pd.read_csv(d / "progress.csv") for d in (our_dir, ray_dir))
    assert list(our_table) == [*ray_table, "late"]
    same = ["loss", "iter", "eval/top 1", "odd", "note", "no", "training_iteration"]
    pd.testing.assert_frame_equal(our_table[same], ray_table[same])
    assert [row["late"] for row in csv_rows(our_dir)] == ["", "", "7"]

    for kind in ("scalars", "histograms", "images"):
        assert set(board(our_dir).Tags()[kind]) == set(board(ray_dir).Tags()[kind])
    assert scalars(our_dir, "ray/tune/loss") == scalars(ray_dir, "ray/tune/loss")
    assert hparams(our_dir) == {"lr": 0.1}
    assert open_run(our_dir).series("late") == ([3], [7])
    for path in (our_dir, our_dir / "progress.csv", ray_dir, ray_dir / "progress.csv"):
        assert repr(open_run(path).series("loss")) == "([1, 2, 3], [0.5, nan, inf])"
        assert open_run(path).series("iter_") == ([1, 2, 3], [0, 1, 2])
        assert open_run(path).series("note")[1] == ['-a,"b"\nc'] * 3
        assert open_run(path).config["lr"] == 0.1


def test_five_axes_are_a_video(tmp_path):
    def play(config):
        tune.report({"episode": np.zeros((1, 2, 3, 4, 5), np.uint8)})

    (result,) = tuner(play, tmp_path, tune_callbacks()).fit()
    (video,) = board(Path(result.path)).Images("ray/tune/episode")
    assert (video.encoded_image_string[:3], video.height, video.width) == (b"GIF", 4, 5)


def report_with_checkpoint(row, step):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "step").write_text(str(step))
        tune.report(row, checkpoint=tune.Checkpoint.from_directory(directory))


def first_step():
    if not (checkpoint := tune.get_checkpoint()):
        return 0
    with checkpoint.as_directory() as directory:
        return int(Path(directory, "step").read_text()) + 1


def fails_once(config):
    """It fails two results after its last checkpoint."""
    start = first_step()
    for step in range(start, 4):
        row = {"new": 1, "b": 20 + step, "a": step} if start else {"a": step, "b": 20 + step}
        row |= {"iter": 100, "note": "two\nlines"}
        report_with_checkpoint(row, step) if start or step < 2 else tune.report(row)
    if not start:
        raise RuntimeError("the first attempt ends here")


def assert_each_iteration_is_there_once(result):
    with result.filesystem.open_input_stream(f"{result.path}/progress.csv") as file:
        table = pd.read_csv(file)
    for frame in (table, result.metrics_dataframe):
        assert frame[["a", "b"]].values.tolist() == [[step, 20 + step] for step in range(4)]
        assert frame["training_iteration"].tolist() == [1, 2, 3, 4]
        assert frame["new"].notna().tolist() == [False, False, True, True]


def test_a_retry_replaces_the_iterations_after_its_checkpoint(tmp_path):
    retry = tune.FailureConfig(max_failures=1)
    (result,) = tuner(fails_once, tmp_path, tune_callbacks(), failure_config=retry).fit()
    assert_each_iteration_is_there_once(result)
    saved = tune.Result.from_path(result.path).best_checkpoints
    assert [metrics["a"] for _, metrics in saved] == [0, 1, 2, 3]


def test_a_trial_that_takes_over_anothers_checkpoint_keeps_its_results(tmp_path):
    tune.register_trainable("endless", endless)
    trial = Trial("endless", storage=StorageContext(tmp_path, "sweep"))
    callbacks = tune_callbacks()
    for steps in ([1, 2, 3], [2, 3]):
        for callback in callbacks:
            callback.log_trial_start(trial)
            for step in steps:
                callback.log_trial_result(0, trial, {"training_iteration": step, "n": step})
        donated = tune.Checkpoint(tmp_path / "sweep" / "another" / "checkpoint_000000")
        manager = trial.run_metadata.checkpoint_manager  # As PopulationBasedTraining does it.
        manager._latest_checkpoint_result = _TrainingResult(donated, {})
    for callback in callbacks:
        callback.log_trial_end(trial)
    for name in ("progress.csv", "result.json"):
        assert open_run(Path(trial.local_path, name)).series("n")[0] == [1, 2, 3, 2, 3]


@pytest.fixture
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    files = pyarrow.fs.S3FileSystem(
        access_key="dummy",
        secret_key="dummy",
        region="us-east-1",
        endpoint_override=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        allow_bucket_creation=True,
    )
    files.create_dir("bucket")
    yield files
    server.stop()


def test_restore_fetches_the_files_from_s3_before_appending(s3):
    first = tuner(fails_once, "bucket", tune_callbacks(), storage_filesystem=s3).fit()
    assert first.num_errors == 1
    staged = Path(first._experiment_analysis.trials[0].local_path)
    staged.rename(staged.with_name("as-on-another-machine"))

    again = tune.Tuner.restore(
        "bucket/sweep", fails_once, resume_errored=True, storage_filesystem=s3
    )
    (result,) = again.fit()
    assert_each_iteration_is_there_once(result)
    names = [info.base_name for info in s3.get_file_info(pyarrow.fs.FileSelector(result.path))]
    assert {name.rpartition(".")[2] for name in names if "tfevents" in name} == {"steptally"}


def never_saves(config):
    tune.report({"attempt": int(Path(config["attempt"]).read_text())})
    raise RuntimeError("it ends before its first checkpoint")


def test_a_trial_that_starts_over_keeps_its_earlier_rows_aside(tmp_path):
    (attempt := tmp_path / "attempt").write_text("1")
    first = tuner(never_saves, tmp_path, tune_callbacks(), {"attempt": str(attempt)}).fit()
    staged = Path(first._experiment_analysis.trials[0].local_path)
    staged.rename(staged.with_name("as-in-another-session"))
    attempt.write_text("2")

    (result,) = tune.Tuner.restore(str(tmp_path / "sweep"), never_saves, resume_errored=True).fit()
    for name in ("progress.csv", "result.json"):
        (earlier,) = Path(result.path).glob(f".steptally/replaced-*/{name}")
        assert open_run(earlier).series("attempt") == ([1], [1])
        assert open_run(Path(result.path, name)).series("attempt") == ([1], [2])


def endless(config):
    while True:
        tune.report({"loss": 1.0})


class Interrupter(tune.Callback):
    results = 0

    def on_trial_result(self, **info):
        self.results += 1
        if self.results == 20:
            os.kill(os.getpid(), signal.SIGINT)


def test_ctrl_c_leaves_every_result_in_storage(tmp_path):
    interrupter, callbacks = Interrupter(), tune_callbacks()
    (result,) = tuner(endless, tmp_path, [*callbacks, interrupter]).fit()
    stored = Path(result.path)
    assert len(csv_rows(stored)) == len(result.metrics_dataframe) == interrupter.results
    assert len(scalars(stored, "ray/tune/loss")) == interrupter.results


def test_200_trials_share_one_writer_and_live_callbacks_pickle(tmp_path):
    """The trials are real, but not started: that would take 200 processes."""
    tune.register_trainable("endless", endless)
    storage = StorageContext(tmp_path, "sweep")
    trials = [Trial("endless", config={"n": n}, storage=storage) for n in range(200)]
    callbacks = tune_callbacks()
    for step in (1, 2):
        for n, trial in enumerate(trials):
            for callback in callbacks:
                result = {"training_iteration": step, "n": n, "huge": 2**70}
                callback.log_trial_result(0, trial, result)

    assert len(descendants("writer")) == 1
    with pytest.raises(NoStorageError, match="No storage is open"):
        get_event_storage()
    copy, *_ = cloudpickle.loads(cloudpickle.dumps(callbacks))
    assert isinstance(copy, CSVLoggerCallback) and isinstance(copy, theirs.CSVLoggerCallback)

    for n, trial in enumerate(trials):
        for callback in callbacks:
            callback.log_trial_end(trial)
        directory = Path(trial.local_path)
        assert [(r["n"], r["huge"]) for r in csv_rows(directory)] == [(str(n), str(2**70))] * 2
        assert open_run(directory).series("n") == ([1, 2], [n, n])
        assert json.loads((directory / "params.json").read_text()) == {"n": n}


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("ray-tune.md")
    assert [len(csv_rows(f.parent)) for f in tmp_path.rglob("progress.csv")] == [5, 5]
    counts, panels, compared = shown("runs")
    assert counts["loss"] == [5, 5]
    assert panels == list(compared["metrics"]) == ["loss", "eval/accuracy"]
    assert sorted(compared["config"]["lr"].values()) == [0.01, 0.1]
