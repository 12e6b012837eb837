"""FSDP1 and DeepSpeed on two real processes, against a twin that is not sharded."""

import collections
import math

import numpy as np
import pytest
from torch import nn

import fastev
from tests.integrations.twins import CLIP, EVERY, RATE, STEPS, Net, loss_of, optimizer_for, twin
from tests.readers import scalars
from tests.watching.models import flat, logged
from tests.watching.pairs import outcomes, told

FSDP, ZERO = ["fsdp", "fsdp_orig"], [f"zero{stage}" for stage in range(4)]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    return outcomes("tests.integrations.sharded_trainers", tmp_path_factory.mktemp("sharded"))


def stored(run):
    [one] = fastev.read(run).values()
    return one


def assert_like(proto, tensor, error):
    values = flat(tensor)
    margin = error * np.abs(values).max() + 1e-7
    assert proto.num == sum(proto.bucket) == values.size
    assert (proto.min, proto.max) == pytest.approx((values.min(), values.max()), abs=margin)
    assert proto.sum / values.size == pytest.approx(values.mean(), abs=margin)
    assert math.sqrt(proto.sum_squares) == pytest.approx(np.linalg.norm(values), error, margin)
    below, ordered = np.cumsum(proto.bucket), np.sort(values)
    assert all(np.searchsorted(ordered, np.array(proto.bucket_limit) - margin) <= below)
    assert all(below <= np.searchsorted(ordered, np.array(proto.bucket_limit) + margin, "right"))


def assert_curve(points, wanted, error, first=0):
    assert points == [(first + at, pytest.approx(one, error)) for at, one in enumerate(wanted)]


def assert_as_twin(run, error=1e-4, inside="", first=0, every=EVERY, updates=False):
    found = {key: one for key, one in logged(run).items() if not key[0].startswith("activations")}
    wanted = {
        (tag.replace("/", f"/{inside}"), first + step): tensor
        for (tag, step), tensor in twin().tensors.items()
        if (step % every == 0 or step == STEPS) and (updates or not tag.startswith("updates"))
    }
    assert found.keys() == wanted.keys()
    for key, tensor in wanted.items():
        assert_like(found[key], tensor, error)
    numbers, steps = scalars(run), range(first, first + STEPS, every)
    assert min(twin().norms) > CLIP
    assert_curve(numbers["health/grad_norm_unclipped"], twin().norms, error, first)
    assert numbers["health/grad_norm"] == [(step, pytest.approx(CLIP, error)) for step in steps]
    assert numbers["health/lr/0"] == [(step, pytest.approx(RATE)) for step in steps]
    return numbers


@pytest.mark.parametrize(
    "name",
    [
        *FSDP,
        *(f"{one}_outside" for one in FSDP),
        "fsdp_orig_grad_op",
        "fsdp_no_shard",
        "fsdp_scaled",
        "fsdp_early_merged",
        *ZERO,
        "zero2_by_hand",
        "zero2_offload",
        "zero3_offload",
    ],
)
def test_the_numbers_are_the_whole_models(outcome, name):
    run = outcome(name).run
    numbers = assert_as_twin(run, updates=name in FSDP + ZERO)
    assert_curve(numbers["health/loss"], twin().losses, 1e-4)
    ran = {(one.kind, one.rank) for one in stored(run).coverage if one.ran and not one.reason}
    kinds = "nonfinite", "spike", "untrained", "large_updates", "vanishing", "dead_units"
    assert ran >= {(kind, rank) for kind in kinds for rank in (0, 1)}
    assert outcome(name, 1).result[0] == []


@pytest.mark.parametrize(
    "name", [*(f"{one}_float16" for one in ZERO[2:]), "zero1_bfloat16", "zero2_bfloat16"]
)
def test_under_deepspeeds_own_precision_and_loss_scale(outcome, name):
    error = 0.2 if "bfloat16" in name else 0.05
    assert_curve(assert_as_twin(outcome(name).run, error)["health/loss"], twin().losses, error / 5)


def test_steps_that_deepspeed_skips_count_and_are_no_fault(outcome):
    numbers = scalars(outcome("zero2_overflow").run)
    net = Net()
    wanted = [
        sum(loss_of(net, net, step, 0, part).item() for part in (0, 1)) / 2 for step in range(STEPS)
    ]
    assert_curve(numbers["health/loss"], wanted, 0.01)
    assert not any(math.isfinite(norm) for _, norm in numbers["health/grad_norm_unclipped"])


def test_a_loss_whose_factor_is_in_doubt_is_left_out(outcome):
    assert "health/loss" not in assert_as_twin(outcome("zero2_plain_backward").run)
    assert "health/loss" not in scalars(outcome("zero0_float16").run)


def test_a_part_of_a_flattened_module_is_selected_by_its_own_shapes(outcome):
    found = outcome("fsdp_part").found
    assert found.keys() == {"weights/weight", "grads/weight", "grads/bias", "activations/output"}
    assert_like(found["weights/weight"], twin().tensors["weights/head.weight", 0], 1e-4)
    assert_like(found["grads/bias"], twin().tensors["grads/head.bias", 0], 1e-4)


@pytest.mark.parametrize("name", [*FSDP, *ZERO[1:3]])
def test_under_lightning(outcome, name):
    numbers = assert_as_twin(outcome(f"lightning_{name}").run, inside="net.")
    assert_curve(numbers["health/loss"], twin().losses, 1e-4)


def test_under_trainer(outcome):
    [run] = {file.parent for file in outcome("trainer_zero3").run.rglob("*tfevents*")}
    numbers = assert_as_twin(run, first=1, every=1)
    assert_curve(numbers["health/loss"], twin().losses, 1e-4, first=1)


def test_stop_on_ends_both_ranks_at_the_faults_step(outcome):
    for rank in (0, 1):
        result = outcome("lightning_nan", rank, warns=True).result
        assert result == ([("nonfinite", 2, "net.blocks.1", 1)], 3)


@pytest.mark.parametrize("name", FSDP + ZERO)
@pytest.mark.parametrize("rank", [0, 1])
def test_watching_changes_no_bit(outcome, name, rank):
    assert outcome(name, rank).result == outcome(f"{name}_unwatched", rank).result


def test_a_nan_is_told_from_its_origin_though_deepspeed_skips_the_step(outcome):
    run = outcome("zero2_nan", warns=True).run
    assert told(stored(run).findings) == [("nonfinite", 2, "blocks.1", 1)]


@pytest.mark.parametrize(
    "name",
    [
        *(f"{one}_backward_nan" for one in FSDP + ZERO[3:]),
        "fsdp_orig_detached",
    ],
)
@pytest.mark.filterwarnings("ignore:.*step")
def test_checks_of_gradients_find_what_they_do_in_the_twin(outcome, name, tmp_path):
    net = Net("detached" if name.endswith("detached") else "backward_nan")
    optimizer = optimizer_for(net)
    with fastev.SummaryWriter(tmp_path) as writer, fastev.watch(net, writer) as watcher:
        for step in range(33 if net.kind == "detached" else STEPS):
            optimizer.zero_grad()
            losses = [loss_of(net, net, step, rank, part) for rank in (0, 1) for part in (0, 1)]
            (sum(losses) / 4).backward()
            nn.utils.clip_grad_norm_(net.parameters(), CLIP)
            optimizer.step()
    [wanted] = watcher.findings
    [found] = stored(outcome(name, warns=True).run).findings
    assert wanted.where[0].startswith("blocks.1")
    assert vars(found) == vars(wanted)


def test_counts_travel_and_no_tensor_does(outcome):
    got = outcome("zero2_traffic")
    plain, watched = (collections.Counter((op, *shape) for op, shape in one) for one in got.result)
    weights = sum(tag.startswith("weights") for tag in got.found)
    assert not plain - watched
    assert sorted((op, rows) for op, rows, _ in (watched - plain).elements()) == sorted(
        (op, rows)
        for op in ("gloo:all_gather", "gloo:reduce")
        for rows in (len(got.found), weights)
    )


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("fsdp_local", "without distributed=False"),
        ("fsdp_early", "after sharding the model"),
        ("fsdp_rank_0", "Call fastev.watch on every rank"),
        ("zero2_autocast", "float16 autocast"),
    ],
)
def test_what_cannot_be_seen_is_left_out_with_one_warning(outcome, name, why):
    got = outcome(name, warns=True)
    [warning] = got.warnings
    assert why in warning
    assert {tag.partition("/")[0] for tag in got.found} == {"activations"}
    numbers = scalars(got.run)
    assert "health/grad_norm" not in numbers
    if name == "fsdp_early":  # Norms need no merging of histograms.
        assert_curve(numbers["health/grad_norm_unclipped"], twin().norms, 1e-4)
    else:
        assert "health/grad_norm_unclipped" not in numbers
        assert not [one for one in stored(got.run).coverage if one.kind == "spike" and one.ran]
    assert ("health/loss" in numbers) == name.startswith("fsdp")
