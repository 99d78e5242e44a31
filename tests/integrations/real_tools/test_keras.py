import os
import threading

import numpy as np
import pytest
from integrations.pages import examples, shown

from steptally import open_run, read_stats

from support import PATIENCE_S, logged

os.environ["KERAS_BACKEND"] = "jax"  # Keras reads it when it is imported.

import keras

from steptally.integrations.keras import SteptallyCallback

X = np.linspace(0, 1, 24).reshape(12, 2)
Y = X.sum(axis=1)


def new_model(**options):
    dense = keras.layers.Dense(1, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((2,)), dense])
    model.compile("sgd", "mse", **options)
    return model


def fit(model, *callbacks, epochs=3, **options):
    options |= {"batch_size": 4, "shuffle": False, "verbose": 0, "validation_data": (X, Y)}
    return model.fit(X, Y, epochs=epochs, callbacks=list(callbacks), **options).history


def test_it_logs_keras_own_history_and_a_later_evaluation(run):
    history = fit(model := new_model(), callback := SteptallyCallback(run, config={"lr": 0.01}))
    score = model.evaluate(X, Y, verbose=0, callbacks=[callback])

    for key in ("loss", "val_loss"):
        assert read_stats(run, key) == ([3, 6, 9], history[key])
    steps, losses = read_stats(run, "batch/loss")
    assert (steps, losses[2::3]) == (list(range(1, 10)), history["loss"])
    assert read_stats(run, "eval/loss") == ([9], [score])
    assert (open_run(run).config, open_run(run).status) == ({"lr": 0.01}, "finished")
    assert "loss" in shown(run)[1]


def test_batches_end_off_the_training_thread_and_are_written_in_order(run):
    class Overtaken(SteptallyCallback):
        last_has_ended = threading.Event()

        def on_train_batch_end(self, batch, logs=None):
            assert threading.current_thread() is not threading.main_thread()
            assert batch > 0 or self.last_has_ended.wait(PATIENCE_S)
            super().on_train_batch_end(batch, logs)
            if batch == 2:
                self.last_has_ended.set()

    fit(new_model(), Overtaken(run), epochs=1)
    assert [row["iter"] for row in logged(run)] == [1, 2, 3, 3]


def test_groups_of_batches_count_each_batch(run):
    fit(new_model(steps_per_execution=2), SteptallyCallback(run), epochs=2)
    assert read_stats(run, "batch/loss")[0] == [2, 3, 5, 6]


def test_data_of_unknown_length_is_counted_and_resumed(run):
    def batches():
        yield from [(X, Y)] * 3

    model = new_model()
    for epoch in (0, 1, 2, 1):
        options = {"initial_epoch": epoch, "epochs": epoch + 1, "shuffle": False, "verbose": 0}
        model.fit(batches(), callbacks=[SteptallyCallback(run)], **options)
    assert read_stats(run, "batch/loss")[0] == [1, 2, 3, 4, 5, 6]


def test_a_restored_fit_equals_an_uninterrupted_one(run, tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 1:
                raise RuntimeError("crash")

    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
    with pytest.raises(RuntimeError, match="crash"):
        fit(new_model(), SteptallyCallback(run), Crash(), backup)
    fit(new_model(), SteptallyCallback(run), backup)
    fit(new_model(), SteptallyCallback(tmp_path / "whole"))
    assert logged(run) == logged(tmp_path / "whole")


def test_a_backup_from_within_the_first_epoch_shifts_no_step(run, tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 2:
                raise RuntimeError("crash")

    def backup():
        return keras.callbacks.BackupAndRestore(tmp_path / "backup", save_freq=1)

    with pytest.raises(RuntimeError, match="crash"):
        fit(new_model(), SteptallyCallback(run), Crash(), backup())
    fit(model := new_model(), SteptallyCallback(run), backup(), epochs=2)
    fit(model, SteptallyCallback(run), epochs=1)
    assert read_stats(run, "batch/loss")[0] == list(range(1, 10))


@pytest.mark.parametrize("epoch", [0, 1])
def test_a_baseline_is_no_result_of_an_earlier_run(run, tmp_path, warned, epoch):
    fit(new_model(), SteptallyCallback(run), epochs=2)
    model, callback = new_model(), SteptallyCallback(run)
    model.evaluate(X, Y, verbose=0, callbacks=[callback])
    fit(model, callback, initial_epoch=epoch)
    model.evaluate(X, Y, verbose=0, callbacks=[SteptallyCallback(run)])
    assert read_stats(run, "eval/loss")[0] == ([9] if epoch else [])
    assert read_stats(tmp_path / "run-2", "eval/loss")[0] == ([0] if epoch else [0, 9])
    assert read_stats(run if epoch else tmp_path / "run-2", "loss")[0] == [3, 6, 9]


def test_a_resume_in_a_new_directory_starts_at_its_epoch(run):
    fit(new_model(), SteptallyCallback(run), initial_epoch=2)
    assert read_stats(run, "batch/loss")[0] == [7, 8, 9]


def test_a_trained_model_goes_on_and_a_new_one_gets_its_own_directory(run, tmp_path, warned):
    callback, trained = SteptallyCallback(run), new_model()
    for model in (trained, trained, new_model()):
        fit(model, callback, epochs=1)
    assert read_stats(run, "loss")[0] == [3, 6]
    assert read_stats(tmp_path / "run-2", "loss")[0] == [3]


def test_the_example_on_pytorch(script):
    (code,) = examples("keras.md")
    script(code, env={"KERAS_BACKEND": "torch"}).finish()
