"""The user's own code in a formula gives at new rows what it gave in training, or is refused."""

import numpy as np
import pytest

import tfbayes as tb
from tests.formulas.test_meaning import encoder, matrix, x


@pytest.mark.parametrize(
    "own", [lambda v: v / 100 if v.max() > 50 else v, lambda v: v.where(v < 100, v.median())]
)
@pytest.mark.parametrize("term", ["own(x)", "s(own(x))"])
def test_dependence_that_only_new_rows_show_is_refused(own, term):
    found = encoder(f"y ~ {term}", own=own)
    for rows in ([2.0], [2.0, 40.0, 3.0]):
        np.testing.assert_allclose(matrix(found, {"x": rows})[:, 0], rows)
    with pytest.raises(tb.ModelError, match="depends on other rows"):
        matrix(found, {"x": [2.0, 200.0, 3.0]})


@pytest.mark.parametrize("term", ["own(x)", "I(x * kept['k'])", "I(x.apply(own))"])
def test_a_variable_that_has_changed_is_refused(term):
    kept = {"k": 2.0}
    found = encoder(f"y ~ {term}", own=lambda v: v * kept["k"], kept=kept)
    kept["k"] = 10.0
    if "kept" in term:  # A number that is looked up keeps its training value.
        np.testing.assert_allclose(matrix(found)[:, 0], 2 * x)
    else:
        with pytest.raises(tb.ModelError, match="no longer gives"):
            matrix(found, {"x": [2.0]})
    kept["k"] = 2.0
    np.testing.assert_allclose(matrix(found)[:, 0], 2 * x)
