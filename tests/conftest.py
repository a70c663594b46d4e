import gc
import os
import tempfile

import pytest

from tests import seed_shift

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ.setdefault("MPLBACKEND", "Agg")
# Each core has a test worker, and idle BLAS threads would spin on the other's.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

if "TF_XLA_FLAGS" not in os.environ:
    # Workers and child processes inherit the folder, so a program that several need compiles once.
    _compiled = tempfile.TemporaryDirectory()
    os.environ["TF_XLA_FLAGS"] = f"--tf_xla_persistent_cache_directory={_compiled.name}"

seed_shift.install()


@pytest.fixture
def small_memory(monkeypatch):
    from tests.shards import shrink_memory

    shrink_memory(monkeypatch.setattr)


def pytest_collection_modifyitems(items):
    if seed_shift.shift:
        for item in items:
            if item.get_closest_marker("stored_seeds"):
                item.add_marker(pytest.mark.skip(reason="Its files were written with one seed."))


def pytest_collection_finish():
    # Tracing makes many small objects, and each full collection would walk all of TensorFlow.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
