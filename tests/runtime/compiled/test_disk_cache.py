import subprocess
import sys

import pytest
import tensorflow as tf

import tfbayes as tb


@pytest.mark.slow
def test_a_second_process_adds_nothing_to_the_cache(tmp_path):
    script = f"import tfbayes as tb; tb.cache_programs({str(tmp_path)!r}); "
    script += "print(tb.fit_laplace(lambda x: -(x - 2) ** 2, seed=0, jit_compile=True).mean())"
    seen = []
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
        seen.append(({each.name for each in tmp_path.iterdir()}, done.stdout))
    assert seen[0][0] and seen[0] == seen[1]


def test_a_late_call_is_refused_and_writes_nothing(tmp_path):
    tf.constant(0)
    with pytest.raises(tb.ModelError, match="already started"):
        tb.cache_programs(tmp_path / "cache")
    assert not list(tmp_path.iterdir())
