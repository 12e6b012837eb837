from tests.integrations.programs import launch
from tests.readers import ROOT


def test_the_keras_tests_pass_on_jax():
    """A process has one backend."""
    files = ["tests/integrations/test_keras.py", "tests/integrations/test_keras_findings.py"]
    tests = [*files, "-p", "no:cacheprovider"]
    env = {"KERAS_BACKEND": "jax", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # It compiles sooner.
    launch("-m", "pytest", "-q", *tests, cwd=ROOT, env=env)
