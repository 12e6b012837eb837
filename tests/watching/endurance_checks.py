"""A long run for `make test-torch`. It finds faults that build up, such as a lost reference."""

from tests.readers import python
from tests.watching.models import steps

TRAINING = """
    import sys, torch, fastev
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-4), torch.ones(2)
    references = []
    with (
        fastev.SummaryWriter(sys.argv[1]) as writer,
        fastev.watch(model, writer, optimizer=optimizer, every=1000),
    ):
        for step in range(100_000):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            if step % 50_000 == 40_000:
                references.append(sys.getrefcount(None))
    print(references[0] - references[1])
"""


def test_100_000_watched_steps(run):
    done = python(TRAINING, run)
    assert "fastev:" not in done.stderr
    assert abs(int(done.stdout)) < 5000
    assert steps(run)["activations/1"] == steps(run)["grads/0.bias"] == [*range(0, 100_000, 1000)]
