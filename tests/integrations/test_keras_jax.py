from tests.integrations.programs import launch
from tests.readers import ROOT


def test_the_keras_tests_pass_on_jax(tmp_path):
    """A process has one backend."""
    files = ["tests/integrations/test_keras.py", "tests/integrations/test_keras_findings.py"]
    tests = [*files, "-p", "no:cacheprovider"]
    env = {"KERAS_BACKEND": "jax", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # It compiles sooner.
    env |= {  # Many tests compile the same small model.
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    launch("-m", "pytest", "-q", *tests, cwd=ROOT, env=env)
