import numpy as np
import pytest

from tfbayes.runtime.runner import RecordStore


@pytest.mark.parametrize("width", [2, 100_000])
@pytest.mark.parametrize("blocks", [[4, 4, 2], [4, 0, 1]], ids=["whole", "cut short"])
def test_blocks_follow_each_other_with_replicas_side_by_side(width, blocks):
    steps = np.random.default_rng(0).normal(size=(10, width))
    store, done = RecordStore(10), 0
    for length in blocks:
        store.add({"position": np.split(steps[done : done + length], 2, axis=1)})
        done += length
    np.testing.assert_array_equal(store.finish()["position"], steps[:done])


def test_a_copy_that_fails_in_the_background_is_reported():
    store = RecordStore(2)
    store.add({"position": [np.zeros((3, 100_000))]})
    with pytest.raises(ValueError, match="shape"):
        store.finish()
