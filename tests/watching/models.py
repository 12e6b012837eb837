"""Small models, a training loop, and numpy's view of what should have been logged."""

import numpy as np
import torch
from torch import nn
from torch.utils import checkpoint

from tests.kernels.oracle import EDGES, expected_buckets
from tests.readers import histograms, occupied

TORCH = tuple(map(int, torch.__version__.split(".")[:2]))


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def batch(seed=0, rows=5):
    return torch.randn(rows, 6, generator=torch.Generator().manual_seed(seed))


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=0.1, **options)


def train(model, optimizer, steps, call=None):
    for step in range(steps):
        optimizer.zero_grad()
        (model if call is None else call)(batch(step)).square().mean().backward()
        optimizer.step()


def save_everything():
    """A `context_fn` for selective checkpointing, which torch has had since 2.5."""
    if TORCH < (2, 5):
        return checkpoint.noop_context_fn()
    return checkpoint.create_selective_checkpoint_contexts(lambda *args, **kwargs: True)


def hook_count(model, *optimizers):
    tables = [t for m in model.modules() for t in (m._forward_hooks, m._forward_pre_hooks)]
    for optimizer in optimizers:
        tables += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return sum(map(len, tables))


def said(recwarn):
    return [str(one.message) for one in recwarn if str(one.message).startswith("fastev: ")]


def steps(run):
    """{tag: [step, ...]} of the histograms."""
    return {tag: [step for step, _ in points] for tag, points in histograms(run).items()}


def steps_but_final(run):
    """The same, without the weights that closing has logged."""
    found = steps(run)
    return {tag: at[: len(at) - ("weights/" in tag)] for tag, at in found.items()}


def names(run, kind):
    return {tag.removeprefix(f"{kind}/") for tag in histograms(run) if tag.startswith(f"{kind}/")}


def logged(run):
    """{(tag, step): HistogramProto}"""
    return {(tag, step): one for tag, points in histograms(run).items() for step, one in points}


def flat(*tensors):
    return np.concatenate([t.detach().to_dense().double().numpy().ravel() for t in tensors])


def norm(tensors):
    return np.linalg.norm(flat(*tensors))


def assert_holds(proto, *tensors, fine=False):
    """The histogram is exactly that of the tensors' finite values, on default edges or its own."""
    values = flat(*tensors)
    values = values[np.isfinite(values)]
    assert (proto.num, proto.min, proto.max) == (values.size, values.min(), values.max())
    assert abs(proto.sum - values.sum()) <= 1e-6 * np.abs(values).sum()
    edges = np.array(proto.bucket_limit) if fine else EDGES
    assert occupied(proto) == expected_buckets(values, edges)
