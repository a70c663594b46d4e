"""The host's BLAS has one thread during `sample`, and then the user's number again."""

import keras
import pytest
import threadpoolctl

import tfbayes as tb
from tfbayes.runtime import blas


def threads():
    pools = blas._libraries().select(user_api="blas").info()
    return {each["num_threads"] for each in pools}


def test_a_run_holds_it_to_one_thread():
    seen = []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(threads()))
    with threadpoolctl.threadpool_limits(2, "blas"):
        tb.sample(tb.Target(lambda x: -0.5 * x**2, 0.0), seed=0, target_ess=400, callbacks=watch)
        assert seen and all(each == {1} for each in seen)
        assert threads() == {2}
        with pytest.raises(tb.ModelError):
            tb.sample(None)
        assert threads() == {2}


def test_runs_that_overlap_give_the_setting_back():
    first, second = blas.one_thread(), blas.one_thread()
    with threadpoolctl.threadpool_limits(2, "blas"):
        first.__enter__(), second.__enter__()
        first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == {2}


def test_a_warning_still_names_the_callers_line():
    with pytest.warns(tb.InferenceWarning) as caught:
        tb.sample(tb.Target(lambda x: -0.5 * x**2, 0.0), seed=0, num_draws=8)
    assert caught.pop(tb.InferenceWarning).filename == __file__
