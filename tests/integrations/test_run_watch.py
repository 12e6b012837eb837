"""`fastev run --watch` on programs that know nothing of fastev."""

import json
import textwrap

import pytest

from tests.integrations.programs import launch, runs_under, torchrun, written_by
from tests.readers import ROOT, histograms, scalars, values

SCRIPT = ROOT / "tests/integrations/scripts/unaware.py"
PROGRAMS = ["plain", "gan", "encoder", "compiled", "sb3", "lightning", "trainer", "broken"]
WATCH = ["-m", "fastev", "run", "--watch", "--every", "2"]


def steps(run, tag):
    return [step for step, _ in values(run)[tag]]


def said(done):
    return [line for line in done.stderr.splitlines() if line.startswith("fastev: ")]


def digests(root):
    return json.loads((root / "digests.json").read_text())


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    root = tmp_path_factory.mktemp("watched")
    return root, launch(*WATCH, SCRIPT, *PROGRAMS, cwd=root)


def test_training_is_bit_identical(watched, tmp_path):
    launch(SCRIPT, *PROGRAMS, cwd=tmp_path, warm=True)
    assert digests(watched[0]) == digests(tmp_path)
    assert list(digests(tmp_path)) == PROGRAMS


@pytest.mark.parametrize(
    ("program", "prefix", "weight", "layer", "size", "count"),
    [
        ("gan", "generator/", "0.weight", "output", 6 * 4, 5),
        ("encoder", "", "0.linear1.weight", "0", 2 * 5 * 16, 3),
        ("sb3", "", "action_net.weight", "mlp_extractor.policy_net.1", 16 * 64, 6),
        ("lightning", "", "net.0.weight", "net.1", 4 * 3, 8),
        ("trainer", "", "transformer.wte.weight", "transformer.h.1", 2 * 4 * 8 * 8, 6),
    ],
)
def test_every_step_is_in_the_programs_run(watched, program, prefix, weight, layer, size, count):
    [run] = runs_under(watched[0] / program)
    assert steps(run, f"{prefix}health/grad_norm_unclipped") == list(range(count))
    for kind in ("weights", "grads"):
        assert steps(run, f"{prefix}{kind}/{weight}") == list(range(0, count, 2))
    sizes = [(step, one.num) for step, one in histograms(run)[f"{prefix}activations/{layer}"]]
    assert sizes == [(step, size) for step in range(0, count, 2)]


def test_a_plain_loop_has_the_values_that_it_computes_itself(watched):
    run = watched[0] / "plain/train"
    found = scalars(run)
    assert dict(found["health/grad_norm_unclipped"]) == pytest.approx(dict(found["norm"]))
    sums = {step: one.sum for step, one in histograms(run)["weights/0.weight"] if step}
    assert sums == pytest.approx({step: dict(found["sum"])[step] for step in (2, 4)}, rel=1e-5)
    assert steps(run, "activations/output") == [0, 2, 4]
    assert values(watched[0] / "plain/val") == {}


def test_each_of_a_gans_models_has_its_own_weights(watched):
    found = histograms(watched[0] / "gan/run")
    for name, size in {"generator": 2 * 8, "critic": 4 * 8}.items():
        sizes = [(step, one.num) for step, one in found[f"{name}/grads/0.weight"]]
        assert sizes == [(0, size), (2, size), (4, size)]


def test_a_compiled_model_is_watched_from_its_second_step(watched):
    assert steps(watched[0] / "compiled/run", "grads/0.weight") == [1, 2, 4]


def test_it_prints_findings_as_they_come_and_at_the_end_where_the_run_is(watched):
    root, done = watched
    [run] = runs_under(root / "broken/runs")
    compiled, finding, last = said(done)
    assert "as happens under torch.compile" in compiled
    assert finding.startswith("fastev: step 0: Infinity first appeared in the output of layer 3")
    assert done.stderr.index(finding) < done.stderr.index("finished step 1")
    assert last.endswith(f"fastev report {run.relative_to(root)}")
    assert done.stderr.endswith(last + "\n")
    assert steps(run, "health/findings/text_summary") == [0]


def test_under_torchrun_rank_0_writes(tmp_path):
    done = torchrun(*WATCH, SCRIPT, "ddp", cwd=tmp_path)
    [run], [last] = runs_under(tmp_path), said(done)
    assert last.endswith(f"fastev report {run.relative_to(tmp_path)}")
    assert (written_by(run), len(list(run.iterdir()))) == ({"fastev"}, 1)
    assert steps(run, "activations/1") == steps(run, "grads/0.weight") == [0, 2, 4]


def test_a_model_that_has_a_watcher_is_left_alone_and_endless_models_are_given_up(tmp_path):
    script = """
        import fastev.watching.api, torch

        def train(model, then=lambda model: None):
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            then(model)
            model(torch.ones(2)).backward()
            optimizer.step()

        writer = fastev.SummaryWriter("run")
        own = lambda model: fastev.watch(model, writer, optimizer="auto", prefix="own")
        train(torch.nn.Linear(2, 1), own)
        fastev.integrations._scout.MOST_SEARCHES = 6
        for _ in range(4):
            train(torch.nn.Linear(2, 1))
        raise SystemExit(3)
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    done = launch(*WATCH, "train.py", cwd=tmp_path, check=False, warm=True)
    tags = {tag for tag in histograms(tmp_path / "run") if tag.endswith("weights/bias")}
    assert tags == {"own/weights/bias", "weights/bias", "model/weights/bias"}
    assert (done.returncode, len(said(done))) == (3, 2)
    assert "looks no more" in said(done)[0]


def test_it_says_when_there_was_nothing_to_watch(tmp_path):
    (tmp_path / "train.py").write_text("import sys; print(sys.argv[1:], 'torch' in sys.modules)")
    done = launch(*WATCH, "-m", "train", "--every", "x", cwd=tmp_path)
    assert done.stdout == "['--every', 'x'] False\n"
    assert done.stderr.startswith("fastev: --watch has watched nothing")
