"""The scenarios of `test_sharded` under Lightning and `Trainer`. As a program it runs them all."""

import os
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from transformers import Trainer, TrainingArguments

from fastev.integrations import lightning, transformers
from tests.integrations.sharded_runs import (
    SCENARIOS,
    configuration,
    deepspeed_on_cpus,
    flattened,
    scenario,
)
from tests.integrations.twins import CLIP, EVERY, STEPS, Net, loss_of, optimizer_for, rows
from tests.watching.pairs import run_scenarios, told


class Module(pl.LightningModule):
    def __init__(self, fault):
        super().__init__()
        self.net = Net(fault)

    def training_step(self, batch, number):
        return loss_of(self.net, self.net, number // 2, self.global_rank, number % 2)

    def configure_optimizers(self):
        return optimizer_for(self.trainer.model)

    def configure_gradient_clipping(self, *args, **kwargs):
        if isinstance(self.trainer.strategy, FSDPOnCpus):
            self.trainer.model.clip_grad_norm_(CLIP)


class FSDPOnCpus(pl.strategies.FSDPStrategy):
    """Lightning offers both strategies only for GPUs, though neither library needs one."""

    def _setup_model(self, model):
        return super()._setup_model(flattened(model, **self.kwargs))


class DeepSpeedOnCpus(pl.strategies.DeepSpeedStrategy):
    def setup_environment(self):
        self.set_world_ranks()
        self._init_config_if_needed()
        deepspeed_on_cpus().init_distributed("gloo")


def under_lightning(rank, writer, stage=None, fault=None, **options):
    where = {"cluster_environment": TorchElasticEnvironment(), "process_group_backend": "gloo"}
    if stage is None:
        strategy = FSDPOnCpus(**where, **options)
    else:
        strategy = DeepSpeedOnCpus(config=configuration(stage), **where)
        strategy.parallel_devices = [torch.device("cpu", number) for number in (0, 1)]
        strategy.config.pop("gradient_accumulation_steps")
    run = Path(writer.log_dir)
    watch = lightning.Watch(every=EVERY, stop_on="nonfinite")
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        logger=lightning.TensorBoardLogger(run.parent, "", run.name, default_hp_metric=False),
        callbacks=[watch],
        max_steps=20 if fault else STEPS,
        accumulate_grad_batches=2,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(fault), list(range(40)))
    return told(watch.findings), trainer.global_step


scenario("lightning_fsdp", under_lightning, use_orig_params=False)
scenario("lightning_fsdp_orig", under_lightning, use_orig_params=True)
for stage in (1, 2):
    scenario(f"lightning_zero{stage}", under_lightning, stage=stage)
scenario("lightning_nan", under_lightning, stage=2, fault="nan")


def under_trainer(rank, writer, stage):
    class Ours(Trainer):
        def create_optimizer(self, *args):
            self.optimizer = optimizer_for(net)
            return self.optimizer

        def compute_loss(self, model, inputs, **options):
            return loss_of(model, net, self.state.global_step, rank, next(parts))

    deepspeed_on_cpus()
    net, parts = Net(), iter([0, 1] * STEPS)
    with mock.patch.dict(os.environ):
        arguments = TrainingArguments(
            writer.log_dir,
            max_steps=STEPS,
            per_device_train_batch_size=len(rows(0, 0, 0)),
            gradient_accumulation_steps=2,
            max_grad_norm=CLIP,
            lr_scheduler_type="constant",
            deepspeed=configuration(stage),
            ddp_backend="gloo",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        data = [{"x": torch.zeros(1)}] * 1000
        Ours(net, arguments, train_dataset=data, callbacks=[transformers.Watch(every=1)]).train()


scenario("trainer_zero3", under_trainer, stage=3)

if __name__ == "__main__":
    run_scenarios(SCENARIOS)
