"""Whether a planted fault really occurs, measured with plain torch and none of fastev.

Each public function makes a test, which takes the `Probe` of a finished run and the step at which
the fault should begin. It returns a verdict and the figure behind it.
"""

import collections
import contextlib
import functools
import statistics
from unittest import mock

import torch
import torch.nn.functional as F

from .training import Trial


def _norm(tensor):
    return tensor.detach().double().norm().item()


def _inside(name, module):
    return not module or f"{name}.".startswith(f"{module}.")


class Probe(Trial):
    """Records a run. Each table is indexed by step, then by name."""

    def __init__(self):
        self.gradients, self.flushed, self.updates, self.lost, self.sizes = (
            collections.defaultdict(dict) for _ in range(5)
        )
        self.logits = collections.defaultdict(list)
        self.recent = collections.defaultdict(lambda: collections.deque(maxlen=32))
        self.first_nonfinite = None

    @contextlib.contextmanager
    def watch(self, model, optimizer):
        self.model = model
        model.register_forward_pre_hook(self._before_forward)
        for name, module in model.named_modules():
            module.register_forward_hook(functools.partial(self._after_forward, name))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                hook = functools.partial(self._after_backward, name)
                parameter.register_post_accumulate_grad_hook(hook)
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)
        fused, softmax = F.scaled_dot_product_attention, F.softmax

        def spy_on_fused(q, k, *rest, scale=None, **options):
            self._note_logits(q @ k.transpose(-2, -1) * (scale or q.shape[-1] ** -0.5))
            return fused(q, k, *rest, scale=scale, **options)

        def spy_on_softmax(scores, **options):
            self._note_logits(scores)
            return softmax(scores, **options)

        with mock.patch.multiple(
            F, scaled_dot_product_attention=spy_on_fused, softmax=spy_on_softmax
        ):
            yield

    def _note_logits(self, scores):
        self.logits[self.step].append(scores.max().item())

    def _check(self, origin, named_tensors):
        for name, tensor in named_tensors:
            if not self.first_nonfinite and not tensor.isfinite().all():
                self.first_nonfinite = (self.step, origin, name)

    def _before_forward(self, model, inputs):
        self._check("input", (("input", x) for x in inputs))
        self._check("weight", model.named_parameters())

    def _after_forward(self, name, module, inputs, output):
        output = output[0] if isinstance(output, tuple) else output
        if isinstance(output, torch.Tensor):
            self._check("output", [(name, output)])
            self._check("buffer", module.named_buffers(name, recurse=False))
            self.sizes[self.step][name] = _norm(output) / output.numel() ** 0.5
            self.recent[name].append(output.detach().clone())

    def _after_backward(self, name, parameter):
        self._check("gradient", [(name, parameter.grad)])
        self.gradients[self.step][name] = _norm(parameter.grad)
        self.flushed[self.step][name] = (parameter.grad == 0).float().mean().item()

    def _before_step(self, *_):
        self.before = {name: p.detach().clone() for name, p in self.model.named_parameters()}

    def _after_step(self, *_):
        self._check("weight", self.model.named_parameters())
        for name, parameter in self.model.named_parameters():
            change = parameter.detach().double() - self.before[name]
            self.updates[self.step][name] = _norm(change) / (_norm(self.before[name]) or 1)
            if parameter.grad is not None and parameter.grad.any():
                self.lost[self.step][name] = (change[parameter.grad != 0] == 0).double().mean()

    def total_gradient(self, step):
        return sum(norm**2 for norm in self.gradients[step].values()) ** 0.5

    def of_matrices(self, table, module, steps):
        """The median of a table over some steps and the weight matrices in a module."""
        names = [n for n, p in self.model.named_parameters() if p.ndim > 1 and _inside(n, module)]
        return statistics.median(
            float(table[step][name]) for step in steps for name in names if name in table[step]
        )


def first_nonfinite(origin, module=""):
    def test(probe, begins):
        step, seen, name = probe.first_nonfinite or (None, None, "")
        return (step, seen) == (begins, origin) and _inside(name, module), f"{seen} {name} {step}"

    return test


def leaps(probe, begins):
    norms = [probe.total_gradient(step) for step in range(begins + 1)]
    ratio = norms[-1] / max(norms[-31:-1])
    return ratio > 10 and not probe.first_nonfinite, f"{ratio:.3g} times the recent maximum"


def never_changes(module=""):
    def test(probe, begins):
        names = [n for n, p in probe.model.named_parameters() if p.requires_grad]
        names = [name for name in names if _inside(name, module)]
        moved = [n for n in names if any(step[n] for step in probe.updates.values())]
        return bool(names) and not moved, f"{len(moved)} of {len(names)} parameters change"

    return test


def rounds_away(module=""):
    def test(probe, begins):
        share = probe.of_matrices(probe.lost, module, range(begins, probe.step))
        return share > 0.8, f"{share:.0%} of the weights with a gradient stay as they were"

    return test


def rewrites(module=""):
    def test(probe, begins):
        ratio = probe.of_matrices(probe.updates, module, range(begins, begins + 5))
        return ratio > 0.2, f"the first five steps are {ratio:.2g} of the weights"

    return test


def never_fires(layer, axis=-1):
    """`layer` feeds a ReLU."""

    def test(probe, begins):
        units = torch.cat(list(probe.recent[layer])).movedim(axis, 0).flatten(1)
        share = (units.amax(1) <= 0).float().mean().item()
        return share > 0.6, f"{share:.0%} of the units are dead at the end"

    return test


def stuck(layer, squash=torch.tanh):
    """`squash` takes the layer's output to the activation, on a scale of -1 to 1."""

    def test(probe, begins):
        values = squash(torch.cat(list(probe.recent[layer])))
        share = (values.abs() > 0.99).float().mean().item()
        return share > 0.7, f"{share:.0%} of the values are at an end, at the end"

    return test


def fades_with_depth(first, last):
    def test(probe, begins):
        steps = range(begins, begins + 20)
        ratio = statistics.median(
            probe.gradients[step][first] / probe.gradients[step][last] for step in steps
        )
        return ratio < 1e-4, f"the first gradient is {ratio:.2g} of the last"

    return test


def grows_with_depth(first, last):
    def test(probe, begins):
        ratio = probe.sizes[begins][last] / probe.sizes[begins][first]
        return ratio > 1e3 and not probe.first_nonfinite, f"outputs grow {ratio:.2g} times"

    return test


def changes_with_time(parameter, low=0.0, high=float("inf")):
    def test(probe, begins):
        start, end = (
            statistics.median(probe.gradients[step][parameter] for step in range(at, at + 5))
            for at in (begins, probe.step - 5)
        )
        verdict = low <= end / start <= high and not probe.first_nonfinite
        return verdict, f"the gradient ends at {end / start:.2g} of what it was"

    return test


def flushes(parameter):
    """The parameter lies behind smooth activations, so nothing else makes its gradient zero."""

    def test(probe, begins):
        share = statistics.median(probe.flushed[s][parameter] for s in range(begins, probe.step))
        return share > 0.6, f"{share:.0%} of the gradient is zero"

    return test


def large_logits(layer):
    """`layer` counts the calls of attention in a forward pass."""

    def test(probe, begins):
        least = min(probe.logits[step][layer] for step in range(begins, probe.step))
        return least > 150, f"the largest logit is never under {least:.0f}"

    return test
