"""Results and checkpoints of networks outlive a change of the defaults."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tfbayes as tb
from tests.results import old_networks
from tfbayes.ops import random

FOLDER = Path(__file__).parent / "format_3" / "networks"
EXPECTED = json.loads((FOLDER / "readings.json").read_text())


@pytest.mark.parametrize("build", old_networks.STILL_RIGHT)
def test_a_result_that_was_right_predicts_as_it_did(build):
    model, x = build()
    result = tb.load(FOLDER / f"{build.__name__}.npz", model)
    np.testing.assert_allclose(old_networks.reading(result, x), EXPECTED[build.__name__], 1e-3)


def test_gaussian_noise_on_logits_is_refused_with_the_reason():
    with pytest.raises(tb.ModelError, match="Gaussian whatever the loss"):
        tb.load(FOLDER / "logits.npz", old_networks.logits()[0])


@pytest.mark.slow
@pytest.mark.stored_seeds
@pytest.mark.filterwarnings("ignore::tfbayes.InferenceWarning")
@pytest.mark.parametrize("method", old_networks.TEMPERED)
def test_a_tempered_run_goes_on_as_it_began(method, tmp_path, monkeypatch):
    def as_it_drew(op, shape, seed, dtype):
        key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
        return op(shape=shape, key=key, counter=counter, alg=1, dtype=dtype)

    monkeypatch.setattr(random, "_philox", as_it_drew)  # So that it ends on the very same numbers.
    result = old_networks.tempered(method, shutil.copytree(FOLDER / method, tmp_path / method))
    assert result.info["likelihood_temperature"] == 0.1
    assert "each row counts for 10" in result.diagnostics.unchecked[-1]
    found = np.concatenate([*result.mean().values()], None)
    np.testing.assert_allclose(found, EXPECTED[method], 1e-3, 1e-4)
