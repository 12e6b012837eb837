"""Real data that needs no download. A source of batches maps a step to inputs and targets.

The tables and photographs are those that scikit-learn bundles, and the English is Python's
language reference.
"""

import functools
from pydoc_data.topics import topics

import torch
from sklearn import datasets

CHARACTERS = 128


@functools.cache
def table(name, standard=True):
    options = {"scaled": False} if name == "diabetes" else {}
    x, y = map(torch.tensor, getattr(datasets, f"load_{name}")(return_X_y=True, **options))
    if name == "diabetes":
        y = ((y - y.mean()) / y.std()).float()[:, None]
    if standard:
        x = x / 16 if name == "digits" else (x - x.mean(0)) / x.std(0)
    return x.float(), y


def rows(name, size=32, standard=True):
    x, y = table(name, standard)

    def batch(step):
        chosen = torch.randint(len(x), (size,))
        return x[chosen], y[chosen]

    return batch


def mapped(batches, change, only_at=None):
    """Pass every batch through `change(inputs, targets)`, or only that of one step."""

    def batch(step):
        inputs, targets = batches(step)
        return change(inputs, targets) if only_at in (None, step) else (inputs, targets)

    return batch


def spoilt(batches, step, index, value):
    """Overwrite part of the inputs of one step."""

    def overwrite(inputs, targets):
        inputs = inputs.clone()
        inputs[index] = value
        return inputs, targets

    return mapped(batches, overwrite, step)


def digits(shape=(64,), size=32, white=1.0):
    return mapped(rows("digits", size), lambda x, y: (x.view(-1, *shape) * white, y))


def images(size=32, white=1.0):
    return digits((1, 8, 8), size, white)


@functools.cache
def _photographs():
    both = [torch.tensor(image) for image in datasets.load_sample_images().images]
    return torch.stack(both).permute(0, 3, 1, 2) / 255


def crops(side=8, size=16):
    """Squares of two photographs, from 0 to 1, and which photograph each is from."""
    photographs = _photographs()
    squares = photographs.unfold(2, side, 1).unfold(3, side, 1)

    def batch(step):
        which = torch.randperm(size) % 2
        top, left = (torch.randint(count, (size,)) for count in squares.shape[2:4])
        return squares[which, :, top, left].contiguous(), which

    return batch


@functools.cache
def english():
    """The lines of prose, without code and tables."""
    lines = (line for name in sorted(topics) for line in topics[name].splitlines())
    return " ".join(line for line in lines if len(line) > 50 and line[0].isalpha())


@functools.cache
def characters():
    return torch.tensor(list(english().encode("ascii", "ignore")))


def text(length=24, size=8, tokens=None):
    """Windows of text, and the same windows one token later."""
    windows = (characters() if tokens is None else tokens).unfold(0, length + 1, 1)

    def batch(step):
        chosen = windows[torch.randint(len(windows), (size,))]
        return chosen[:, :-1].contiguous(), chosen[:, 1:].contiguous()

    return batch


def padded_text(length=24, size=8):
    """Windows of unequal length, padded with token 0 and target -100."""

    def pad(tokens, targets):
        padding = torch.arange(length) >= torch.randint(length // 3, length + 1, (size, 1))
        return tokens.masked_fill(padding, 0), targets.masked_fill(padding, -100)

    return mapped(text(length, size), pad)
