"""What needs TensorFlow itself. `make test-tensorflow` names this file; pytest does not find it."""

import keras
import pytest
import tensorflow as tf

import fastev
from fastev.integrations.keras import TensorBoard
from tests.integrations.test_keras import assert_describes, fit, small_model
from tests.readers import event_files, histograms, python, scalars


def test_keras_runs_on_tensorflow():
    assert keras.backend.backend() == "tensorflow"


@pytest.mark.parametrize("order", ["tensorflow, fastev", "fastev, tensorflow"])
def test_fastev_imports_beside_it(tmp_path, order):
    code = f"""
        import sys, {order}
        with fastev.SummaryWriter(sys.argv[1]) as writer:
            writer.add_scalar("loss", tensorflow.constant(0.5), 1)
            writer.add_hparams({{"lr": 0.1}}, {{}}, run_name=".")
    """
    python(code, tmp_path)
    assert scalars(tmp_path) == {"loss": [(1, 0.5)]}


def test_its_tensors_and_messages_go_in_and_its_reader_reads_them(tmp_path):
    message = tf.compat.v1.Summary(value=[{"tag": "ready", "simple_value": 2}])
    with fastev.SummaryWriter(tmp_path) as writer:
        writer.add_histogram("variable", tf.Variable([1, 2, 3], dtype=tf.bfloat16), 1)
        writer.file_writer.add_summary(message, 2)
    _, first, second = tf.compat.v1.train.summary_iterator(str(*event_files(tmp_path)))
    assert (first.step, first.summary.value[0].histo.sum) == (1, 6)
    assert (second.step, second.summary) == (2, message)


def test_mirrored_weights_count_once(tmp_path):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        model = small_model()
    fit(model, TensorBoard(tmp_path, histogram_freq=1))
    ((_, proto),) = histograms(tmp_path / "train")["hidden/kernel/histogram"]
    assert_describes(proto, model.get_weights()[0])
