"""`gp(x, z, ...)`: a Matérn Gaussian process, with an effect for each distinct place."""

from typing import Any

import numpy as np
import pandas as pd

from tfbayes import options
from tfbayes.annotations import Nest, Values
from tfbayes.data import columns
from tfbayes.errors import ModelError
from tfbayes.formulas.parameters import defaults
from tfbayes.formulas.parameters.effects import Effects
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.formulas.parameters.process import Process
from tfbayes.formulas.terms.dependent.matern import POLYNOMIALS, Exact, Matern, NearestNeighbours
from tfbayes.formulas.terms.dependent.term import DependentTerm
from tfbayes.formulas.terms.term import Arrays, Role
from tfbayes.prediction.predictor import Groups
from tfbayes.runtime.memory import require_memory

_MOST_IN_A_LINE, _MOST_PLACES, _MOST_EXACT = 10_000, 2000, 250


class GaussianProcess(DependentTerm):
    """The arrays also have each row's "places"."""

    usage = "gp(x), or gp(x, z, nu=2.5, isotropic=True)"

    def learn(  # type: ignore[override]
        self, frame: pd.DataFrame, /, x: Any, *others: Any, nu: Any = 1.5, isotropic: Any = False
    ) -> None:
        self._columns = [self.column(each, "Each coordinate") for each in (x, *others)]
        if not (np.isscalar(nu) and nu in POLYNOMIALS):
            raise ModelError(f"nu, the smoothness, must be 0.5, 1.5 or 2.5, not {nu!r}.")
        self._nu, self._is_isotropic = float(nu), options.flag("isotropic", isotropic)  # type: ignore[arg-type]
        self._is_date = [each.read(frame).dtype.kind == "M" for each in self._columns]
        self.predictors = tuple(name for each in self._columns for name in each.names)
        self._places = np.unique(self._read(frame), axis=0)
        self.size = len(self._places)
        for each, width in zip(self._columns, np.ptp(self._places, axis=0), strict=True):
            if not width:
                raise ModelError(f"'{each.text}' is the same in every row. Leave it out.")
        if self.size > (most := _MOST_PLACES if others else _MOST_IN_A_LINE):
            raise ModelError(
                f"There are {self.size:,} different places, past the limit of {most:,}. Round "
                "the coordinates, or use a smooth, as in s(x) or s(x, z). In time, ar() and "
                "trend() take long series."
            )

    def _read(self, frame: pd.DataFrame) -> np.ndarray:
        found = []
        for each, is_date in zip(self._columns, self._is_date, strict=True):
            column = each.read(frame)
            if is_date != (column.dtype.kind == "M"):
                kind = "dates" if is_date else "numbers"
                raise ModelError(f"'{each.text}' held {kind} in the training data. Convert it.")
            if is_date:
                column = (column - pd.Timestamp(0, tz=column.dt.tz)) / pd.Timedelta(days=1)
            found.append(columns.numbers(column))
        return np.column_stack(found) + 0.0

    def locate(self, frame: pd.DataFrame, groups: Groups) -> Arrays:
        places = self._read(frame)
        every = pd.DataFrame(np.concatenate([self._places, places]))
        codes = every.groupby([*every], sort=False).ngroup().to_numpy(np.int32)
        return {"codes": codes[self.size :], "places": places}

    def effects(self, role: Role, priors: Priors, arrays: Arrays, weights: np.ndarray) -> Process:
        widths, labels = np.ptp(self._places, axis=0), [each.text for each in self._columns]
        is_one = self._is_isotropic or len(labels) == 1
        width = np.sqrt(np.mean(widths**2)) if is_one else widths
        scale = self.parameter(role, priors, "scale", defaults.process_scale(role.unit))
        usual, others = defaults.length_scale(width), {"labels": None if is_one else labels}
        length = self.parameter(role, priors, "length_scale", usual, **others)
        kind = Exact if self.size <= _MOST_EXACT else NearestNeighbours
        found = kind(role.prefix + self.name, self._places, self._nu, scale, length)
        found.guesses = {scale.name: role.unit, length.name: 0.25 * width}
        return found

    def draws_at(self, effects: Effects, draws: Arrays, arrays: Arrays, stream: int | None) -> Nest:
        assert isinstance(effects, Matern)
        known, (codes, rows) = draws[effects.name], np.unique(arrays["codes"], return_index=True)
        if codes[-1] < self.size:
            return known
        what = f"{len(known):,} draws at {codes[-1] + 1:,} places"
        require_memory(24.0 * len(known) * (codes[-1] + 1), what, "Lower num_draws.")
        found, is_new = np.zeros((len(known), codes[-1] + 1)), codes >= self.size
        found[:, : self.size] = known
        found[:, codes[is_new]] = effects.kriged(draws, arrays["places"][rows[is_new]])
        return found

    def moments_beyond(self, effects: Process, draws: Values, arrays: Arrays) -> np.ndarray:
        assert isinstance(effects, Matern)
        return effects.moments(draws, arrays["places"])
