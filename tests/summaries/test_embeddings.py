import random
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from google.protobuf import text_format
from PIL import Image
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig
from tensorboard.plugins.projector.projector_plugin import _read_tensor_tsv_file
from torch.utils.tensorboard import SummaryWriter as TorchWriter

import fastev
from fastev.pipeline import assets
from tests.readers import eventually, scalars
from tests.sweeps import FULL_SWEEP

rng = np.random.default_rng(3)


def config(run):
    return text_format.Parse((run / "projector_config.pbtxt").read_text(), ProjectorConfig())


def vectors(run, entry):
    return _read_tensor_tsv_file(str(run / entry.tensor_path))


def lines(run):
    return (run / config(run).embeddings[0].metadata_path).read_bytes().decode().split("\n")[:-1]


def sprite(run):
    about = config(run).embeddings[0].sprite
    return np.asarray(Image.open(run / about.image_path)), list(about.single_image_dim)


def test_the_same_files_as_torch(ours, torchs):
    mat, images = rng.normal(size=(7, 4)), torch.tensor(rng.random((7, 1, 3, 3)))

    def calls(writer):
        writer.add_embedding(mat, [f"词 {n}" for n in range(7)], images, 3, 'a/b\\c"% ')
        writer.add_embedding(torch.tensor(mat).float(), [[1, "x"]] * 7, metadata_header=["n", "s"])
        writer.add_embedding(mat, np.arange(7, dtype="f4") / 10, global_step=-2)

    mine, theirs = ours(calls), torchs(calls)
    assert config(mine) == config(theirs)
    for entry in config(theirs).embeddings:
        assert np.array_equal(vectors(mine, entry), vectors(theirs, entry))
        assert (mine / entry.metadata_path).read_bytes() == (
            theirs / entry.metadata_path
        ).read_bytes()
    np.testing.assert_equal(sprite(mine), sprite(theirs))


def test_every_float32_comes_back_exactly(ours):
    mat = rng.integers(0, 2**32, (400, 50), np.uint32).view(np.float32)
    mat[~np.isfinite(mat)] = 0
    run = ours(lambda w: w.add_embedding(mat))
    assert vectors(run, config(run).embeddings[0]).tobytes() == mat.tobytes()


def test_earlier_writers_entries_are_kept(tmp_path):
    with TorchWriter(tmp_path) as writer:
        writer.add_embedding(np.eye(2), tag="torch")
    with (tmp_path / "projector_config.pbtxt").open("a") as file:
        file.write('embeddings { tensor_name: "w" bookmarks_path: "b" tensor_shape: [1, 2] }')
    earlier = list(config(tmp_path).embeddings)
    for size, tag in [(2, "first"), (3, "second"), (4, "first")]:
        with fastev.SummaryWriter(tmp_path) as writer:
            writer.add_embedding(np.eye(size), tag=tag)
    *kept, second, first = config(tmp_path).embeddings
    assert kept == earlier
    assert (second.tensor_name, len(vectors(tmp_path, second))) == ("second:00000", 3)
    assert (first.tensor_name, len(vectors(tmp_path, first))) == ("first:00000", 4)


@pytest.mark.parametrize(
    ("metadata", "header", "expected"),
    [
        (["a\tb", "c\r\nd", ""], None, [r"a\tb", r"c\r\nd", '""']),
        (torch.tensor([3, 4, 5]), None, ["3", "4", "5"]),
        (list(torch.tensor([3, 4, 5])), None, ["3", "4", "5"]),
        (iter("abc"), ["word"], ["a", "b", "c"]),
        ([["a"], ["b"], [" "]], ["word"], ["a", "b", '"" ']),
        (np.arange(6).reshape(3, 2), ("x\ty", "z"), ["x\\ty\tz", "0\t1", "2\t3", "4\t5"]),
        (pd.DataFrame({"n": [1, 2, 3], "s": list("abc")}), None, ["n\ts", "1\ta", "2\tb", "3\tc"]),
        (pd.Series(list("abc"), index=[7, 8, 9]), None, ["a", "b", "c"]),
    ],
)
def test_each_point_has_one_line_of_metadata(ours, metadata, header, expected):
    run = ours(lambda w: w.add_embedding(np.eye(3), metadata, metadata_header=header))
    assert lines(run) == expected


def test_tall_integer_thumbnails_from_numpy(ours):
    a, b, c = images = rng.integers(0, 256, (3, 5, 2), np.uint8)
    sheet, size = sprite(ours(lambda w: w.add_embedding(np.eye(3), label_img=images)))
    assert size == [2, 5]
    assert np.array_equal(sheet[..., 0], np.block([[a, b], [c, 0 * c]]))


def test_a_sprite_shrinks_to_what_the_projector_loads(ours):
    images = np.broadcast_to(np.uint8([10, 20, 30])[:, None, None], (3, 1, 5000))
    sheet, size = sprite(ours(lambda w: w.add_embedding(np.eye(3), label_img=images)))
    assert size == [4096, 1]
    assert np.array_equal(sheet[..., 0], np.repeat([[10, 20], [30, 0]], 4096, axis=1))


def test_what_the_projector_would_hide_warns(ours):
    with pytest.warns(UserWarning, match="replaces an earlier one"):
        ours(lambda w: [w.add_embedding(np.eye(2)) for _ in range(2)])
    with pytest.warns(UserWarning, match="NaN or infinity"):
        ours(lambda w: w.add_embedding([[np.nan]]))


@pytest.mark.parametrize("shape", [(1, 1), (40_000, 1), (3, 16_384), (2, 16_385), (1, 40_000)])
def test_any_shape_is_written_whole(ours, shape):
    mat = rng.standard_normal(shape[::-1]).T
    run = ours(lambda w: w.add_embedding(mat))
    assert np.array_equal(vectors(run, config(run).embeddings[0]), mat.astype(np.float32))


@pytest.mark.parametrize("seed", range(3))
def test_the_config_lists_the_last_of_each_name_whoever_wrote_it(tmp_path, seed):
    choose, expected = random.Random(seed).choice, {}
    for size in range(1, 30):
        with fastev.SummaryWriter(tmp_path) as writer:
            for step in {choose(range(6)) for _ in range(3)}:
                writer.add_embedding(
                    np.ones((size, 1)), global_step=step, tag=(tag := choose("aé"))
                )
                expected[f"{tag}:{step:05}"] = size
        if choose([False, False, True]):
            with (tmp_path / "projector_config.pbtxt").open("a") as file:
                file.write("# Another program's remark\n")
    found = [(e.tensor_name, len(vectors(tmp_path, e))) for e in config(tmp_path).embeddings]
    assert sorted(found) == sorted(expected.items())


def test_a_dead_processs_lock_holds_up_no_scalar_and_is_taken_over(tmp_path, monkeypatch):
    (lock := tmp_path / "projector_config.pbtxt.lock").write_text("another's")
    monkeypatch.setattr(assets, "STALE_SECONDS", float("inf"))
    with fastev.SummaryWriter(tmp_path) as writer:
        writer.add_embedding(np.eye(2))
        eventually((tmp_path / "00000/default/tensors.tsv").exists)
        writer.add_scalar("a", 1, 1)
        eventually(lambda: scalars(tmp_path))
        is_listed = (tmp_path / "projector_config.pbtxt").exists()
        monkeypatch.setattr(assets, "STALE_SECONDS", 0)
    assert (is_listed, len(config(tmp_path).embeddings), lock.exists()) == (False, 1, False)


@pytest.mark.parametrize("between", ["flush", "close", "get_logdir"])
def test_each_entry_of_the_config_is_parsed_once(tmp_path, monkeypatch, between):
    parsed, parse = [], text_format.Parse
    monkeypatch.setattr(text_format, "Parse", lambda x, to: parsed.append(x) or parse(x, to))
    with fastev.SummaryWriter(tmp_path) as first, fastev.SummaryWriter(tmp_path) as second:
        for step in range(60):
            (writer := [first, second][step % 2]).add_embedding(np.eye(2), global_step=step)
            getattr(writer, between)()
    assert b"".join(parsed).count(b"tensor_name") == len(config(tmp_path).embeddings) == 60


@pytest.mark.parametrize(("bound", "count"), [(8 << 20, 1), (8 << 20, 2), (2 << 20, 1)])
def test_large_embeddings_stay_within_the_bound(tmp_path, bound, count):
    scale = 1 if FULL_SWEEP else 2  # Each number is formatted under tracemalloc, which is slow.
    mat = np.empty((2500 // scale, 512), np.float32)
    bound = max(bound // scale, 2 << 20)  # Formatting takes about 1 MB whatever the size.
    with fastev.SummaryWriter(tmp_path, max_pending_bytes=bound) as writer:
        writer.add_embedding([[0]], tag="warm")
        tracemalloc.start()
        try:
            for step in range(count):
                mat[:] = step + 0.123
                writer.add_embedding(mat, global_step=step)
            mat[:] = -1
            writer.flush()
            assert tracemalloc.get_traced_memory()[1] < bound
        finally:
            tracemalloc.stop()
    for step, entry in enumerate(config(tmp_path).embeddings[1:]):
        assert np.array_equal(vectors(tmp_path, entry), np.full_like(mat, step + 0.123))


def test_scalars_do_not_wait_for_a_large_embedding(tmp_path):
    with fastev.SummaryWriter(tmp_path) as writer:
        writer.add_embedding(rng.standard_normal((20_000, 512), np.float32))
        eventually((tmp_path / "00000/default/tensors.tsv").exists)
        writer.add_scalar("a", 1, 1)
        eventually(lambda: scalars(tmp_path))
        assert not (tmp_path / "projector_config.pbtxt").exists()
    assert len(config(tmp_path).embeddings) == 1
