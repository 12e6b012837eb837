"""Nested values. JAX's own flattening says what the names and the leaves are."""

import collections
import dataclasses

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastev
from tests.readers import histograms, scalars

Pair = collections.namedtuple("Pair", "left right")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    inside: object
    label: str = dataclasses.field(default="box", metadata={"static": True})


def by_jax(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def counted(run):
    return {tag: (one.num, one.sum) for tag, [(_, one)] in histograms(run).items()}


def containers(inner):
    named = st.one_of(
        st.dictionaries(st.sampled_from("abc"), inner | st.none()),
        st.dictionaries(st.integers(0, 3), inner),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
    )
    return named | st.lists(named, min_size=1, max_size=3)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(containers(st.recursive(st.integers(-9, 9).map(np.float32), containers, max_leaves=6)))
def test_any_tree(tmp_path_factory, tree):
    run = tmp_path_factory.mktemp("run")
    tree = {"top": tree} if isinstance(tree, dict) else tree
    with fastev.SummaryWriter(run / "s") as one, fastev.SummaryWriter(run / "h") as other:
        one.add_metrics(tree, 3)
        other.add_histograms(tree, 3)
    assert scalars(run / "s") == {tag: [(3, leaf)] for tag, leaf in by_jax(tree).items()}
    assert counted(run / "h") == {tag: (1, leaf) for tag, leaf in by_jax(tree).items()}


def test_layers_in_lists_and_the_state_of_optax(tmp_path):
    params = [(jax.numpy.ones((3, 2)), jax.numpy.ones(2)), (), {"scale": jax.numpy.ones(4)}]
    optimizer = optax.chain(optax.clip(1), optax.masked(optax.adam(1), [(True, False), (), True]))
    tree = {"params": params, "state": optimizer.update(params, optimizer.init(params))[1]}
    with fastev.SummaryWriter(tmp_path) as writer:
        writer.add_histograms(tree, 0)
    expected = {tag: (leaf.size, pytest.approx(leaf.sum())) for tag, leaf in by_jax(tree).items()}
    assert counted(tmp_path) == expected
    assert "state/1/inner_state/0/mu/0/0" in expected


@pytest.mark.parametrize(
    "value",
    [
        [1, 2, 3, 4],
        [[1, 2], [3, 4]],
        [torch.tensor([1, 2]), np.array([3, 4])],
        [Pair(1, 2), Pair(3, 4)],
        pd.Series([1, 2, 3, 4]),
        scipy.sparse.dok_array([[1, 2], [3, 4]]),
        fastev.Histogram.of([1, 2, 3, 4]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_makes_one_array_is_one_histogram(tmp_path, value):
    with fastev.SummaryWriter(tmp_path) as writer:
        writer.add_histograms({"flat": value}, 0)
        writer.add_histograms({"a": {"b": value}}, 0)
    assert counted(tmp_path) == {"flat": (4, 10), "a/b": (4, 10)}


def test_metrics_in_a_named_tuple_or_a_series(tmp_path):
    with fastev.SummaryWriter(tmp_path) as writer:
        writer.add_metrics({"a": Pair(1, 2.0), "one": [3]}, 0)
        writer.add_metrics(pd.Series({"b": 4}), 0)
    expected = {"a/left": 1, "a/right": 2, "one": 3, "b": 4}
    assert scalars(tmp_path) == {tag: [(0, value)] for tag, value in expected.items()}


def test_a_bad_tree_names_the_place_and_logs_nothing(tmp_path):
    loop, ring = {}, []
    loop["again"] = loop
    ring += [ring, ring]
    bad = {
        "'a/b'.*add_text": {"a": {"b": "text"}},
        "two entries named 'a/b'": {"a": {"b": 1}, "a/b": 2},
        "'loop' contains itself": {"loop": loop},
        "'ring' contains itself": {"ring": ring},
    }
    with fastev.SummaryWriter(tmp_path) as writer:
        for message, tree in bad.items():
            with pytest.raises(ValueError, match=message):
                writer.add_metrics({"fine": 1, **tree}, 0)
    assert scalars(tmp_path) == {}
