"""An option chooses only what it names, and one that does not apply is refused."""

import numpy as np
import pytest

import tfbayes as tb
from tests.results import stored_regressions


def test_a_temperature_chooses_no_other_sampler():
    x = np.linspace(0, 1, 30)
    model = tb.linear_regression(x, np.sin(9 * x))
    plain, asked = (tb.sample(model, seed=0, **given) for given in ({}, {"temperature": 1}))
    np.testing.assert_array_equal(asked.draws["intercept"], plain.draws["intercept"])
    with pytest.raises(tb.ModelError, match="temperature is for"):
        tb.sample(model, temperature=0.5)


@pytest.mark.parametrize("given", [{"curvature": "diagonal"}, {"jit_compile": True}])
def test_an_option_that_the_sparse_laplace_fit_would_ignore_is_refused(given):
    with pytest.raises(tb.ModelError, match=f"{next(iter(given))} does not apply"):
        tb.fit_laplace(stored_regressions.grouped(), **given)
