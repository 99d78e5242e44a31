import pickle
from pathlib import Path

import lightning
import pytest
import torch
from integrations.pages import board, hparams, run_examples, shown
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner

from steptally import open_run, read_stats
from steptally.integrations.lightning import SteptallyLogger

from support import logged

QUICK = {"max_epochs": 2, "limit_train_batches": 3, "limit_val_batches": 1, "accelerator": "cpu"}


class Model(BoringModel):
    def __init__(self, lr=0.1, dtype=torch.float16):
        super().__init__()
        self.save_hyperparameters()

    def training_step(self, batch, index):
        self.log("loss", (result := super().training_step(batch, index))["loss"])
        return result

    def validation_step(self, batch, index):
        self.log("val/loss", self.step(batch))

    def on_train_end(self):
        self.logger.experiment.put_histogram("weights", self.layer.weight)


def test_it_logs_what_lightnings_own_logger_does(tmp_path):
    ours, theirs = SteptallyLogger(tmp_path), CSVLogger(tmp_path / "theirs")
    trainer = lightning.Trainer(logger=[ours, theirs], log_every_n_steps=1, **QUICK)
    trainer.fit(model := Model())
    trainer.validate(model)  # After the first `finalize`.

    run = Path(ours.log_dir)
    assert run == tmp_path / "lightning_logs" / "version_0"
    for key, count in (("loss", 6), ("val/loss", 3)):
        assert read_stats(run, key) == read_stats(theirs.log_dir, key)
        assert len(read_stats(run, key)[0]) == count
    assert open_run(run).config == hparams(run) == {"lr": 0.1, "dtype": "torch.float16"}
    assert board(run).Tags()["histograms"] == ["weights"]
    assert SteptallyLogger(tmp_path).version == 1
    counts, panels, compared = shown(run)
    assert (counts["loss"], panels) == ([6], ["loss", "val/loss"])
    assert set(compared["metrics"]) == {"loss", "epoch", "val/loss"}


class TwoOptimizers(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.log("loss", 1.0)
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.parameters(), 0.1) for _ in range(2)]


def fit(top, model, saving=None, checkpoint=None, **options):
    """Train as version "v", and keep the checkpoints in order of their steps."""
    saver = ModelCheckpoint(top / "saved", "{step:02d}", save_top_k=-1, **saving or {})
    lightning.Trainer(
        logger=SteptallyLogger(top, None, "v"),
        callbacks=[LearningRateMonitor("step"), saver],
        **{**QUICK, "log_every_n_steps": 1, **options},
    ).fit(model, ckpt_path=checkpoint)
    return sorted((top / "saved").iterdir())


@pytest.mark.parametrize(
    ("model", "saving", "options"),
    [
        (Model, {}, {}),
        (Model, {"every_n_train_steps": 2}, {}),
        (Model, {"save_on_train_epoch_end": False}, {"val_check_interval": 2}),
        (Model, {}, {"accumulate_grad_batches": 2}),
        (Model, {}, {"log_every_n_steps": 2}),
        (TwoOptimizers, {}, {}),
        (Model, {}, {"enable_autolog_hparams": False}),
    ],
)
def test_a_resumed_fit_has_each_step_once(tmp_path, model, saving, options):
    def steps():
        run = open_run(tmp_path / "v")
        return {key: run.series(key)[0] for key in ("loss", "val/loss", "lr-SGD")}

    first, *_ = fit(tmp_path, model(), saving, **options)
    uninterrupted = steps()
    fit(tmp_path, model(), saving, first, **options)
    assert steps() == uninterrupted and all(uninterrupted.values())
    assert (tmp_path / "v" / ".steptally" / "rewound").exists()


def test_rows_at_the_models_own_steps_are_never_rewound(tmp_path):
    class ByTokens(Model):
        def on_train_batch_end(self, *_):
            self.log("step", 1000.0 * self.global_step)

    first, _ = fit(tmp_path, ByTokens())
    fit(tmp_path, ByTokens(), checkpoint=first)
    assert read_stats(tmp_path / "v", "loss")[0][:3] == [1000, 2000, 3000]


def test_a_new_fit_leaves_an_earlier_run_and_its_hyperparameters_alone(tmp_path, warned):
    fit(tmp_path, Model(lr=0.1))
    first, *_ = fit(tmp_path, Model(lr=0.2))
    fit(tmp_path, Model(lr=0.2), checkpoint=first, max_epochs=3)
    for name, lr, count in (("v", 0.1, 6), ("v-2", 0.2, 9)):
        run = open_run(tmp_path / name)
        assert (run.config["lr"], run.series("loss")[0]) == (lr, list(range(count)))
    assert SteptallyLogger(tmp_path, None, "v").log_dir == str(tmp_path / "v-2")
    assert sum("goes to" in text for text in warned) == 1


class Crashing(Model):
    def on_train_end(self):
        raise RuntimeError("crash")


def trainer_in(top):
    return lightning.Trainer(logger=SteptallyLogger(top, None, "v"), log_every_n_steps=1, **QUICK)


def test_a_resume_finds_its_run_by_its_hyperparameters_and_touches_no_other(tmp_path, warned):
    checkpoint = fit(tmp_path, Model(lr=0.1))[0].rename(tmp_path / "first.ckpt")
    with pytest.raises(RuntimeError, match="crash"):
        fit(tmp_path, Crashing(lr=0.2))
    other = logged(tmp_path / "v-2")
    fit(tmp_path, Model(lr=0.1), checkpoint=checkpoint, max_epochs=3)
    assert read_stats(tmp_path / "v", "loss")[0] == list(range(9))
    run = open_run(tmp_path / "v-2")
    assert (logged(run.path), run.config["lr"], run.status) == (other, 0.2, "failed")


def test_a_later_baseline_or_test_changes_nothing_of_an_earlier_training(tmp_path, warned):
    with pytest.raises(RuntimeError, match="crash"):
        trainer_in(tmp_path).fit(Crashing(lr=0.1))
    before = logged(tmp_path / "v")
    trainer_in(tmp_path).test(Model(lr=0.7))
    (trainer := trainer_in(tmp_path)).validate(model := Model(lr=0.2))
    trainer.fit(model)
    earlier, later = open_run(tmp_path / "v"), open_run(tmp_path / "v-2")
    assert (logged(earlier.path), earlier.config["lr"], earlier.status) == (before, 0.1, "failed")
    assert (later.config["lr"], later.series("val/loss")[0]) == (0.2, [0, 2, 5])


def test_a_test_goes_to_the_resumed_run_and_not_to_a_baselines(tmp_path, warned):
    first, _ = fit(tmp_path, Model())
    (trainer := trainer_in(tmp_path)).validate(model := Model())
    trainer.fit(model, ckpt_path=first)
    model.on_test_epoch_end = lambda: model.log("score", 1.0)
    trainer_in(tmp_path).test(model)
    assert read_stats(tmp_path / "v", "loss")[0] == list(range(6))
    assert read_stats(tmp_path / "v", "score")[1] == [1]
    assert sum("resumes in" in text for text in warned) == 1


def test_a_subclass_with_its_own_experiment_is_rewound(tmp_path):
    class Own(SteptallyLogger):
        @property
        def experiment(self):
            return super().experiment

    first, _ = fit(tmp_path, Model())
    trainer = lightning.Trainer(logger=Own(tmp_path, None, "v"), log_every_n_steps=1, **QUICK)
    trainer.fit(Model(), ckpt_path=first)
    assert [row["iter"] for row in logged(tmp_path / "v") if "loss" in row] == list(range(6))


def test_a_restart_that_fails_before_it_trains_raises_an_alert(tmp_path):
    fit(tmp_path, Model())
    with pytest.raises(FileNotFoundError):
        trainer_in(tmp_path).fit(Model(), ckpt_path=tmp_path / "missing.ckpt")
    assert [alert["kind"] for alert in open_run(tmp_path / "v").alerts] == ["failed"]


def test_the_tuner_is_no_failure(tmp_path):
    model = Model()
    model.lr = 0.1
    trainer = lightning.Trainer(
        logger=SteptallyLogger(tmp_path), default_root_dir=tmp_path, **QUICK
    )
    Tuner(trainer).lr_find(model, num_training=3, update_attr=False)
    run = open_run(trainer.log_dir)
    assert (run.status, run.alerts) == ("finished", [])


def test_a_preempted_fit_is_killed_though_lightning_exits_with_zero(tmp_path, script):
    code = f"""
        import signal
        import lightning
        from lightning.pytorch.demos.boring_classes import BoringModel
        from steptally.integrations.lightning import SteptallyLogger

        class Model(BoringModel):
            def on_train_batch_end(self, *_):
                signal.raise_signal(signal.SIGTERM)

        lightning.Trainer(logger=SteptallyLogger(".", None, "v"), **{QUICK}).fit(Model())
    """
    assert "The run was killed: A signal stopped it" in script(code).finish()[1]
    run = open_run(tmp_path / "v")
    assert (run.status, [alert["kind"] for alert in run.alerts]) == ("killed", ["killed"])


def test_a_baseline_and_a_longer_fit_stay_in_the_run(tmp_path):
    trainer = lightning.Trainer(logger=SteptallyLogger(tmp_path), log_every_n_steps=1, **QUICK)
    for trainer.fit_loop.max_epochs in (1, 2):
        trainer.validate(model := Model())
        trainer.fit(model)
    assert read_stats(trainer.log_dir, "loss")[0] == list(range(6))
    assert read_stats(trainer.log_dir, "val/loss")[0] == [0, 2, 3, 5]


def test_a_version_is_continued_and_takes_any_value(tmp_path):
    logger = SteptallyLogger(tmp_path, name=None, version="v")
    logger.log_metrics(metrics={"iter": torch.tensor(1), "device": torch.device("cpu")}, step=4)
    for copy in (pickle.loads(pickle.dumps(logger)), SteptallyLogger(tmp_path, None, "v")):
        lightning.Fabric(accelerator="cpu", loggers=copy).log("a", 2.0)
        copy.finalize("success")
    assert logged(tmp_path / "v") == [
        {"iter": 4, "iter_": 1, "device": "cpu"},
        {"iter": 5, "a": 2.0},
        {"iter": 6, "a": 2.0},
    ]


def test_two_processes_log_once_and_later_rows_need_no_close(tmp_path, script):
    code = f"""
        import lightning
        from lightning.pytorch.demos.boring_classes import BoringModel
        from steptally.integrations.lightning import SteptallyLogger

        class Model(BoringModel):
            def on_train_batch_end(self, *_):
                self.log("rank", float(self.global_rank))
                self.logger.experiment.put_text("note", "hello")

        logger = SteptallyLogger(".")
        logger.log_hyperparams({{"lr": 0.1}})
        lightning.Trainer(
            logger=logger, strategy="ddp_fork", devices=2, log_every_n_steps=1, **{QUICK}
        ).fit(Model())
        logger.log_metrics({{"late": 1}}, step=9)
    """
    script(code, env={"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}).finish()
    (run,) = (tmp_path / "lightning_logs").iterdir()
    assert read_stats(run, "rank") == (list(range(6)), [0] * 6)
    assert len(read_stats(run, "note")[0]) == 6
    assert read_stats(run, "late") == ([9], [1])


def test_resume_rewinds_once_though_each_stage_has_new_processes(tmp_path, script):
    code = f"""
        import lightning
        from lightning.pytorch.demos.boring_classes import BoringModel
        from steptally.integrations.lightning import SteptallyLogger

        class Model(BoringModel):
            def on_train_batch_end(self, *_):
                self.log("loss", 1.0)

            def on_test_epoch_end(self):
                self.log("test", 1.0)

        logger = SteptallyLogger(".", None, "v", resume=0)
        trainer = lightning.Trainer(
            logger=logger, strategy="ddp_fork", devices=1, log_every_n_steps=1, **{QUICK}
        )
        trainer.fit(model := Model())
        trainer.test(model)
    """
    abandoned = SteptallyLogger(tmp_path, None, "v")
    abandoned.log_metrics({"loss": 9.0}, 3)
    abandoned.finalize("failed")
    script(code, env={"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}).finish()
    assert read_stats(tmp_path / "v", "loss") == (list(range(6)), [1] * 6)
    assert read_stats(tmp_path / "v", "test")[1] == [1]


def test_the_trainers_log_dir_is_the_versions_folder(tmp_path):
    """LightningCLI saves its config there, and aborts if it finds one."""
    for version in range(2):
        trainer = lightning.Trainer(logger=SteptallyLogger(tmp_path), **QUICK)
        assert trainer.log_dir == str(tmp_path / "lightning_logs" / f"version_{version}")
        trainer.fit(Model())


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples("lightning.md")
    assert list(tmp_path.glob("runs/lightning_logs/version_0/checkpoints/*.ckpt"))
