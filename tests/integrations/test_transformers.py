import pytest
from adapters.pages import run_examples, shown
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from steptally import open_run, read_stats
from steptally.integrations.transformers import SteptallyCallback

from support import logged

DATA = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8


def trainer_in(directory, *callbacks):
    arguments = TrainingArguments(
        directory, max_steps=4, logging_steps=1, save_steps=2, report_to="none", use_cpu=True
    )
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
    return Trainer(model, arguments, train_dataset=DATA, callbacks=list(callbacks))


def test_it_logs_the_trainers_history_and_what_follows_the_end(tmp_path):
    trainer = trainer_in(tmp_path, SteptallyCallback)
    trainer.train()
    trainer.evaluate(DATA)
    trainer.log({"test_words": {"a"}})

    run, history = tmp_path / "steptally", trainer.state.log_history
    assert [row["iter"] for row in logged(run)] == [row["step"] for row in history]
    for ours, theirs in (("train/loss", "loss"), ("eval/loss", "eval_loss")):
        assert read_stats(run, ours)[1] == [row[theirs] for row in history if theirs in row]
    assert read_stats(run, "test/words") == ([4], ["{'a'}"])
    assert open_run(run).config["max_steps"] == 4
    counts, panels, compared = shown(tmp_path)  # The checkpoints' copies are not other runs.
    assert (counts["train/loss"], panels[0], compared["runs"]) == ([4], "train/loss", [str(run)])


class Crash(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 4:
            raise RuntimeError("crash")


def test_a_crashed_training_is_resumed_in_the_same_process(tmp_path, run):
    with pytest.raises(RuntimeError, match="crash"):
        trainer_in(tmp_path, SteptallyCallback(run), Crash).train()
    trainer = trainer_in(tmp_path, SteptallyCallback(run, resume=3))
    trainer.train(resume_from_checkpoint=True)
    trainer.evaluate(DATA)  # Opens the run again, which must not rewind it again.
    assert read_stats(run, "train/loss")[0] == [1, 2, 3, 4]


def test_a_second_trainer_does_not_rewind_what_the_first_has_logged_since(tmp_path, run):
    first, second = (trainer_in(tmp_path, SteptallyCallback(run, resume=0)) for _ in range(2))
    first.train()
    second.evaluate(DATA)
    assert read_stats(run, "train/loss")[0] == [1, 2, 3, 4]


def test_other_processes_write_nothing_and_trials_get_folders(tmp_path, run):
    trainer = trainer_in(tmp_path, SteptallyCallback(run))
    trainer.state.is_world_process_zero = False
    trainer.log({"a": 0})
    assert not run.exists()

    trainer.state.is_world_process_zero = trainer.state.is_hyper_param_search = True
    for number in (0, 1):
        trainer.callback_handler.on_train_begin(trainer.args, trainer.state, trainer.control)
        trainer.log({"a": number})
    trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
    assert [read_stats(run / f"trial{n}", "train/a")[1] for n in (0, 1)] == [[0], [1]]


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("transformers.md")
