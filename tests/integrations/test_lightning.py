import pickle
from pathlib import Path

import lightning
import torch
from adapters.pages import board, hparams, run_examples, shown
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger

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
