"""joblib has pools and queues of its own."""

import pytest

from tests.pipeline.scripts import script


@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_a_workers_own_writer_has_stored_all_when_its_task_ends(tmp_path, backend):
    code = f"""
        import joblib
        from tests.pipeline.scripts import steps

        def task(run, first):
            sys.kept = [*getattr(sys, "kept", []), SummaryWriter(run)]
            log(sys.kept[-1], range(first, first + 5))

        tasks = [joblib.delayed(task)(run, first) for first in range(0, 30, 5)]
        joblib.Parallel(2, backend={backend!r})(tasks)
        assert sorted(steps(run)) == list(range(30))
    """
    script(tmp_path, code)
