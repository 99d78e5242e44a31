import pytest
from integrations.pages import run_examples, shown
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from steptally import open_run, read_stats
from steptally.integrations.transformers import SteptallyCallback

from support import logged

DATA = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8


def trainer_in(directory, *callbacks, **changes):
    settings = {"max_steps": 4, "logging_steps": 1, "save_steps": 2} | changes
    arguments = TrainingArguments(directory, report_to="none", use_cpu=True, **settings)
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


@pytest.mark.parametrize("options", [{}, {"resume": 3}])
def test_a_crashed_training_is_resumed_in_the_same_process(tmp_path, run, options):
    with pytest.raises(RuntimeError, match="crash"):
        trainer_in(tmp_path, SteptallyCallback(run), Crash).train()
    trainer = trainer_in(tmp_path, SteptallyCallback(run, **options))
    trainer.train(resume_from_checkpoint=True)
    trainer.evaluate(DATA)  # Opens the run again, which must not rewind it again.
    assert read_stats(run, "train/loss")[0] == [1, 2, 3, 4]


def test_one_trainer_goes_back_to_a_checkpoint_twice(tmp_path, run):
    trainer = trainer_in(tmp_path, SteptallyCallback(run))
    trainer.evaluate(DATA)
    for checkpoint in (None, tmp_path / "checkpoint-2", tmp_path / "checkpoint-2"):
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert read_stats(run, "train/loss") == ([1, 2, 3, 4], losses)
    assert read_stats(run, "eval/loss")[0] == [0]


@pytest.mark.parametrize(("every", "steps"), [(3, [3, 6]), (5, [5])])
def test_a_checkpoint_before_the_first_log_is_no_gap(tmp_path, run, every, steps):
    settings = {"max_steps": 6, "logging_steps": every}
    with pytest.raises(RuntimeError, match="crash"):
        trainer_in(tmp_path, SteptallyCallback(run), Crash, **settings).train()
    trainer_in(tmp_path, SteptallyCallback(run), **settings).train(resume_from_checkpoint=True)
    assert read_stats(run, "train/loss")[0] == steps


@pytest.mark.parametrize("changes", [{}, {"learning_rate": 0.5}])
def test_a_second_training_has_its_own_directory_and_resumes_there(tmp_path, run, warned, changes):
    trainer_in(tmp_path / "first", SteptallyCallback(run)).train()
    before = (run / "history.json").read_bytes()
    with pytest.raises(RuntimeError, match="crash"):
        trainer_in(tmp_path, SteptallyCallback(run), Crash, **changes).train()
    longer = trainer_in(tmp_path, SteptallyCallback(run), max_steps=5, **changes)
    longer.train(resume_from_checkpoint=True)

    assert (run / "history.json").read_bytes() == before
    assert read_stats(tmp_path / "run-2", "train/loss")[0] == [1, 2, 3, 4, 5]
    assert sum("goes to" in text for text in warned) == 1 and "'max_steps': 4 -> 5" in str(warned)


def test_the_same_training_again_does_not_repeat_steps(tmp_path, run, warned):
    for _ in range(2):
        trainer_in(tmp_path, SteptallyCallback(run)).train()
    for directory in (run, tmp_path / "run-2"):
        assert read_stats(directory, "train/loss")[0] == [1, 2, 3, 4]
    assert open_run(tmp_path / "run-2").config == open_run(run).config != {}
    assert sum("earlier training" in text for text in warned) == 1


@pytest.mark.parametrize("resumes", [False, True])
def test_a_baseline_never_lands_in_an_earlier_run(tmp_path, run, warned, resumes):
    trainer_in(tmp_path, SteptallyCallback(run)).train()
    trainer = trainer_in(tmp_path, SteptallyCallback(run), max_steps=5)
    trainer.evaluate(DATA)
    trainer.train(resume_from_checkpoint=resumes)
    assert read_stats(run, "eval/loss")[0] == []
    assert read_stats(tmp_path / "run-2", "eval/loss")[0] == [0]
    assert read_stats(run if resumes else tmp_path / "run-2", "train/loss")[0] == [1, 2, 3, 4, 5]


def test_a_crash_before_the_first_log_raises_an_alert(tmp_path, run, script):
    code = """
        from integrations.real_tools.test_transformers import Crash, SteptallyCallback, trainer_in

        trainer_in("model", SteptallyCallback("run"), Crash, logging_steps=500).train()
    """
    script(code).finish(1)
    assert [alert["kind"] for alert in open_run(run).alerts] == ["failed"]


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
