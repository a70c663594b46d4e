"""`NonlinearModel`: a regression whose main predictors are the parameters of a curve."""

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.errors import ModelError
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.nonlinear.design import CurveDesign
from tfbayes.formulas.terms.term import Arrays, Role

# Among the default priors: each parameter's typical value, and the size of a large change in it.
KEY = "sizes of the curve's parameters"
_PRIOR_DRAWS = 1000


class NonlinearModel(FormulaModel):
    """Until `KEY` has been learned from the data, the user's priors give those sizes."""

    feature = "nonlinear=True"

    @property
    def design(self) -> CurveDesign:
        design = self.encoder.designs[""]
        assert isinstance(design, CurveDesign)
        return design

    def _main_roles(self) -> list[Role]:
        names = self.design.curve.names
        sizes = self.priors.defaults.get(KEY) or {name: self._of_prior(name) for name in names}
        return [
            Role(f"{k} ", f"{k}_", f"{k}_", float(sizes[k][0]), float(sizes[k][1])) for k in names
        ]

    def _of_prior(self, name: str) -> tuple[float, float]:
        design = self.encoder.designs[f"{name} "]
        asked = [f"{name}_intercept"] * design.has_intercept
        asked = asked or [f"{name}_coefficients[{label}]" for label in design.labels]
        draws = [np.zeros(0)]
        for each in asked:
            rest = None if design.has_intercept else self.priors.any_shape(f"{name}_coefficients")
            if not (prior := self.priors.given(each) or rest):
                raise ModelError(
                    f"Nothing but a prior can say where to look for '{name}'. Give one that covers "
                    f'its plausible values, as in priors={{"{each.partition("[")[0]}": '
                    "tfd.Normal(0, 10)}."
                )
            draws.append(np.ravel(prior.sample(_PRIOR_DRAWS, seed=tf.constant([0, 0]))))
        if not asked:
            return 0.0, 1.0
        low, middle, high = np.quantile(np.concatenate(draws), [0.16, 0.5, 0.84])
        return middle, (high - low) / 2

    def _arguments(
        self, main: list, own: Values, shared: Nest, x: Arrays
    ) -> tuple[tf.Tensor, Values]:
        return super()._arguments([self.design.value(main, x)], own, shared, x)
