"""Random set-ups, watched and not, agree in weights, random state, compiles and live tensors."""

import contextlib
import functools
import gc
import random
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fastev
from tests.sweeps import FULL_SWEEP
from tests.watching.models import TORCH, flat, said
from tests.watching.test_compile import Backend

CHOICES = {
    "body": ["mlp", "conv", "attention", "encoder", "frozen encoder", "recurrent"],
    "precision": ["float32", "float32", "bfloat16", "autocast", "scaled"],
    "checkpointing": [None, None, "reentrant", "plain", "offloaded"],
    "compile": [None, None, "model", "body", "loss"],
    "optimizer": ["sgd", "adam", "fused", "closure", "two"],
    "sharding": [None, None, "ddp", "fsdp2" if TORCH >= (2, 6) else None],
    "clipping": [None, "torch", "by hand"],
    "parts": [1, 2],
    "kernel": ["", "", "torch"],
}


class Attention(nn.Linear):
    def forward(self, x):
        q, k, v = super().forward(x)[:, None].chunk(3, -1)
        return functional.gelu(
            functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1)[:, 0]
        )


class Recurrent(nn.GRU):
    def forward(self, x):
        return torch.tanh(super().forward(x)[0])


BODIES = {
    "mlp": lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Dropout(0.2)),
    "conv": lambda: nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.SiLU()),
    "attention": lambda: Attention(8, 24),
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    "recurrent": lambda: Recurrent(8, 8, batch_first=True),
}


class Net(nn.Module):
    def __init__(self, body, checkpointing):
        super().__init__()
        self.stem, self.head = nn.Linear(8, 8), nn.Linear(8, 3)
        self.body = BODIES[body.removeprefix("frozen ")]()
        self.frozen, self.checkpointing = body.startswith("frozen"), checkpointing
        if self.frozen:
            self.body.requires_grad_(False)

    def forward(self, x):
        if self.frozen:
            return self.head(functional.relu(self.stem(self.body.eval()(x))))
        x = functional.leaky_relu(self.stem(x))
        if self.checkpointing == "offloaded":
            with torch.autograd.graph.save_on_cpu():
                return self.head(self.body(x))
        if self.checkpointing:
            reentrant = self.checkpointing == "reentrant"
            return self.head(checkpoint(self.body, x, use_reentrant=reentrant))
        return self.head(self.body(x))


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        store = (tmp_path_factory.mktemp("rank") / "store").as_uri()
        dist.init_process_group("gloo", store, world_size=1, rank=0)
    yield
    dist.destroy_process_group()


def set_up(seed):
    rng = random.Random(seed)
    chosen = {name: rng.choice(values) for name, values in CHOICES.items()}
    if chosen["body"] == "recurrent" or chosen["checkpointing"] == "offloaded":
        chosen["compile"] = chosen["compile"] and "loss"  # The compiler takes neither.
    if chosen["body"] == "conv" and chosen["checkpointing"]:
        chosen["compile"] = chosen["compile"] and "body"  # It cannot recompute a running count.
    if chosen["optimizer"] == "closure" and chosen["precision"] == "scaled":
        chosen["precision"] = "autocast"
    if chosen["sharding"] == "fsdp2":
        chosen["precision"] = chosen["precision"].replace("scaled", "autocast")
    return chosen


def optimizers_for(model, kind):
    trained = [one for one in model.parameters() if one.requires_grad]
    if kind == "two":
        return [torch.optim.SGD(trained[:2], 0.05), torch.optim.AdamW(trained[2:])]
    if kind == "sgd":
        return [torch.optim.SGD(trained, 0.05, 0.9)]
    return [torch.optim.Adam(trained, fused=kind == "fused")]


def outcome(chosen, watch):
    torch.compiler.reset()
    torch.manual_seed(0)
    dtype = torch.bfloat16 if chosen["precision"] == "bfloat16" else torch.float32
    net = model = Net(chosen["body"], chosen["checkpointing"]).to(dtype)
    backend, criterion, alive = Backend(), lambda y: y.float().square().mean(), []
    if chosen["compile"] == "body":
        net.body.compile(backend=backend)
    if chosen["sharding"] == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (1,))
        for part in (net.body, net):
            fully_shard(part, mesh=mesh)
    elif chosen["sharding"]:
        model = nn.parallel.DistributedDataParallel(net)
    if chosen["compile"] == "model":
        model = torch.compile(model, backend=backend)
    elif chosen["compile"] == "loss":
        criterion = torch.compile(criterion, backend=backend, fullgraph=True)
    optimizers = optimizers_for(net, chosen["optimizer"])
    scaler = torch.amp.GradScaler("cpu", enabled=chosen["precision"] == "scaled")

    def note(tensor):
        alive.append(torch.multiprocessing.reductions.StorageWeakRef(tensor.untyped_storage()))
        return tensor

    def backward():
        net.zero_grad()
        for _ in range(chosen["parts"]):
            with torch.autocast("cpu", enabled=chosen["precision"] in ("autocast", "scaled")):
                loss = criterion(note(model(note(torch.randn(5, 4, 8, dtype=dtype)))))
            scaler.scale(note(loss)).backward()
        if chosen["clipping"] == "torch":
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        elif chosen["clipping"]:
            net.head.weight.grad.mul_(0.5)
        if chosen["sharding"] != "fsdp2":
            note(net.head.weight.grad)

    counts = []
    with watch(model):
        for _ in range(7):
            if chosen["optimizer"] == "closure":
                optimizers[0].step(backward)
            else:
                backward()
                for optimizer in optimizers:
                    scaler.step(optimizer)
                scaler.update()
            net.zero_grad()
            with torch.no_grad():
                seen = (
                    net.eval()(torch.ones(5, 4, 8, dtype=dtype)) if not chosen["compile"] else None
                )
            net.train()
            counts.append(sum(not one.expired() for one in alive))
    state = [getattr(one, "to_local", one.detach)() for one in net.state_dict().values()]
    values = flat(*state, torch.get_rng_state(), *[seen] * (seen is not None))
    return values, (len(backend.graphs), backend.runs, counts)


@pytest.mark.parametrize("seed", range(400 if FULL_SWEEP else 24))
def test_watching_changes_nothing(writer, seed, recwarn, monkeypatch):
    chosen = set_up(seed)
    monkeypatch.setenv("FASTEV_KERNEL", chosen["kernel"])
    gc.disable()  # Or it would free what is in a cycle, at moments that differ.
    try:
        bare = outcome(chosen, lambda model: contextlib.nullcontext())
        watched = outcome(chosen, functools.partial(fastev.watch, writer=writer, every=3))
    finally:
        gc.enable()
    np.testing.assert_array_equal(watched[0], bare[0], str(chosen))
    assert watched[1][:2] == bare[1][:2], chosen
    assert all(np.less_equal(watched[1][2], bare[1][2])), chosen
    assert not [one for one in said(recwarn) if "could not" in one], chosen
