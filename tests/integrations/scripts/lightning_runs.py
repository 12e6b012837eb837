"""A small module for the Lightning tests. As a script: `lightning_runs.py PACKAGE DEVICES`."""

import importlib
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

pl = importlib.import_module(sys.argv[1] if __name__ == "__main__" else "lightning.pytorch")

DATA = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class Module(pl.LightningModule):
    def __init__(self, lr=0.1, sizes=(4, 3), notes=None):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(*sizes), nn.Tanh(), nn.Linear(sizes[1], 1))
        self.example_input_array = DATA[:1]

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        loss = self.net(batch).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", self.net(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


def fit(module, logger, *callbacks, ckpt_path=None, **options):
    """Four batches an epoch."""
    options = {"max_epochs": 2, "log_every_n_steps": 1, **QUIET, **options}
    trainer = pl.Trainer(logger=logger, callbacks=list(callbacks), **options)
    trainer.fit(module, DataLoader(DATA, 4), DataLoader(DATA, 8), ckpt_path=ckpt_path)
    return trainer


if __name__ == "__main__":
    from fastev.integrations.lightning import TensorBoardLogger, Watch

    devices = int(sys.argv[2])
    watches = [Watch(every=2)]
    if devices > 1:
        watches.append(Watch(every=2, prefix="all", distributed=True))
    logger = TensorBoardLogger("logs", log_graph=True)
    fit(Module(), logger, *watches, devices=devices, strategy="ddp" if devices > 1 else "auto")
