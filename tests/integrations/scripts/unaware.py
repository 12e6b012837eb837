"""Trains what its arguments name, each in a directory of that name. Knows nothing of fastev.

`digests.json` gets a hash of each one's final weights and of the random generators.
"""

import contextlib
import copy
import hashlib
import json
import os
import random
import sys
import warnings
from pathlib import Path

assert not {"fastev", "torch"} <= set(sys.modules)  # `fastev run` leaves that import to us.

import numpy as np  # noqa: E402
import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.tensorboard import SummaryWriter  # noqa: E402


def mlp(inputs=4, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, outputs))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.01)
    optimizer.step()
    return norm


def plain():
    """Its writers come after its optimizer, and its model is a copy that it exports."""
    model = copy.deepcopy(mlp())
    optimizer = torch.optim.Adam(model.parameters())
    torch.jit.script(model).save("first.pt")
    with SummaryWriter("train") as writer, SummaryWriter("val"):
        for step in range(5):
            norm = descend(optimizer, model(torch.randn(6, 4)).square().mean())
            writer.add_scalar("norm", norm, step)
            writer.add_scalar("sum", model[0].weight.sum(), step + 1)
    torch.jit.script(model).save("last.pt")
    return [model]


def gan():
    generator, critic = mlp(2, 4), mlp()
    first, second = (torch.optim.Adam(one.parameters()) for one in (critic, generator))
    with SummaryWriter("run"):
        for _ in range(5):
            fake = generator(torch.randn(6, 2))
            descend(first, critic(fake.detach()).mean() - critic(torch.randn(6, 4)).mean())
            descend(second, -critic(fake).mean())
    return [generator, critic]


def encoder():
    """It evaluates first, by a fused kernel that a hook would switch off."""
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True))
    optimizer = torch.optim.Adam(model.parameters())
    with torch.no_grad(), torch.profiler.profile() as profiler:
        model.eval()(torch.randn(2, 5, 16))
    assert any("transformer_encoder_layer_fwd" in event.name for event in profiler.events())
    model.train()
    with SummaryWriter("run"):
        for _ in range(3):
            descend(optimizer, model(torch.randn(2, 5, 16))[..., 0].mean())
    return [model]


def compiled():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    fast = torch.compile(model, backend="eager", fullgraph=True)
    with SummaryWriter("run"):
        for _ in range(5):
            descend(optimizer, fast(torch.randn(6, 4)).square().mean())
    return [model]


def compiled_function():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    loss = torch.compile(lambda x: model(x).square().mean(), backend="aot_eager", fullgraph=True)
    with SummaryWriter("run"):
        for _ in range(5):
            descend(optimizer, loss(torch.randn(6, 4)))
    return [model]


def by_hand():
    model = mlp()
    with SummaryWriter("run") as writer:
        for step in range(5):
            model.zero_grad()
            (loss := model(torch.randn(6, 4)).square().mean()).backward()
            writer.add_scalar("norm", nn.utils.clip_grad_norm_(model.parameters(), 0.01), step)
            writer.add_scalar("loss", loss, step)
            for parameter in model.parameters():
                parameter.data.add_(parameter.grad, alpha=-0.1)
    return [model]


def trainer_resumed():
    from trainer_runs import gpt, trainer

    trainer(gpt(), "first", save_steps=3, save_strategy="steps").train()
    trainer(model := gpt(), "second").train(resume_from_checkpoint="first/checkpoint-3")
    return [model]


def lightning_gan():
    import lightning.pytorch as pl

    class GAN(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.maker, self.critic, self.automatic_optimization = mlp(4, 4), mlp(), False

        def configure_optimizers(self):
            return [torch.optim.Adam(one.parameters()) for one in (self.critic, self.maker)]

        def training_step(self, x):
            for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(loss := sign * self.critic(self.maker(x)).mean())
                optimizer.step()
            self.log("loss", loss)

    options = {"enable_checkpointing": False, "enable_progress_bar": False, "log_every_n_steps": 1}
    pl.Trainer(max_epochs=1, **options).fit(
        gan := GAN(), torch.utils.data.DataLoader(torch.randn(6, 4))
    )
    return [gan]


def sb3():
    from stable_baselines3 import PPO

    options = {"n_steps": 32, "batch_size": 16, "n_epochs": 1, "seed": 0, "device": "cpu"}
    agent = PPO("MlpPolicy", "CartPole-v1", tensorboard_log="runs", **options).learn(96)
    agent.save("agent")
    agent.logger.close()
    return [agent.policy]


def lightning():
    from lightning_runs import Module, fit

    fit(module := Module(), True)
    return [module]


def trainer():
    from trainer_runs import gpt, trainer

    trainer(model := gpt(), "output", gradient_accumulation_steps=2).train()
    return [model]


def broken():
    """It has no writer, and wants no warnings."""
    warnings.simplefilter("ignore")
    model = mlp()
    model[3].bias.data.fill_(torch.inf)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        descend(optimizer, model(torch.randn(6, 4)).square().mean())
        print("finished step", step, file=sys.stderr)
    return [model]


def ddp():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    torch.distributed.init_process_group("gloo")
    wrapped = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(torch.distributed.get_rank())
    for _ in range(5):
        descend(optimizer, wrapped(torch.randn(6, 4)).square().mean())
    torch.distributed.destroy_process_group()
    return [model]


def digest(models):
    tensors = [torch.get_rng_state(), *(p for model in models for p in model.state_dict().values())]
    draws = repr((random.random(), np.random.rand())).encode()
    return hashlib.sha256(draws + b"".join(one.numpy().tobytes() for one in tensors)).hexdigest()


if __name__ == "__main__":
    digests, models = {}, {}  # The models live to the end, as they would in a script each.
    for name in sys.argv[1:]:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        os.makedirs(name, exist_ok=True)
        with contextlib.chdir(name):
            models[name] = globals()[name]()
            digests[name] = digest(models[name])
    if os.environ.get("RANK", "0") == "0":
        Path("digests.json").write_text(json.dumps(digests))
