"""`Latent`: where a regression's coefficients and effects lie, and what links them."""

from functools import cached_property

import numpy as np
import scipy.sparse

from tfbayes.annotations import Nest, Values
from tfbayes.data.rows.nests import Batch, as_arrays, length
from tfbayes.formulas.coordinates.layout import unstacked
from tfbayes.formulas.latent.banded import Ordering, cheapest_ordering
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.model import FormulaModel
from tfbayes.formulas.parameters.component import Component, Estimates
from tfbayes.formulas.parameters.effects import BasisEffects, Effects
from tfbayes.formulas.parameters.process import Process


class Latent:
    """The latent values are the centred coefficients and the effects, predictor by predictor.

    Attributes:
        layout: The one in which they are their own coordinates.
        places: Where a point of it has them. `outer` is where it has the rest.
        spans: Where each component's values lie among them.
    """

    def __init__(self, model: FormulaModel, estimates: Estimates) -> None:
        self.model, self.layout = model, model.layout(estimates, is_natural=True)
        by_name = unstacked(
            model.stacks, self.layout.free.from_columns(np.arange(self.layout.size))
        )
        parts = [k for each in model.predictors for k in (each.fixed, *each.effects.values()) if k]
        own = [np.concatenate([np.ravel(by_name[name]) for name in each.shapes]) for each in parts]
        self.places = np.concatenate(own)
        self.outer = np.setdiff1d(np.arange(self.layout.size), self.places)
        spans = np.split(np.arange(len(self.places)), np.cumsum([*map(len, own)])[:-1])
        self.spans: dict[Component, np.ndarray] = dict(zip(parts, spans, strict=True))
        self.effects = [each for each in parts if isinstance(each, Effects)]

    def matrix(self, rows: Batch) -> scipy.sparse.csr_array:
        """From the latent values to each predictor at the rows."""
        blocks = [_matrix(each, as_arrays(rows["x"])) for each in self.model.predictors]
        return scipy.sparse.block_diag(blocks, "csr")

    def constraints(self, values: Values) -> np.ndarray | None:
        """Those of all the effects, as [..., constraint, latent value], if there are any."""
        found = []
        for effects in self.effects:
            if (own := effects.constraints(values)) is not None:
                found.append(np.zeros((*own.shape[:-1], len(self.places))))
                found[-1][..., self.spans[effects]] = own
        return np.concatenate(found, -2) if found else None

    @cached_property
    def ordering(self) -> Ordering:
        """The quickest way to factor their precision, for the rows in memory."""
        rows, size = self.model.rows.sample, len(self.places)
        # A smooth's columns are dense, so it is in the band only if nothing else can be.
        terms: list[Component] = [k for k in self.effects if not isinstance(k, BasisEffects)]
        terms = terms or [*self.spans]
        in_terms, steps = np.zeros(size), np.full(size, np.nan)
        links: Nest = scipy.sparse.csr_array((size, size))
        for each in terms:
            in_terms[span := self.spans[each]] = 1
            if isinstance(each, Process) and each.steps is not None:
                steps[span] = each.steps
            pattern = each.pattern if isinstance(each, Effects) else np.tril_indices(len(span))
            ones = np.ones(len(pattern[0]))
            links += scipy.sparse.csr_array((ones, span[[*pattern]]), (size, size))
        same_row = scipy.sparse.hstack(
            [scipy.sparse.eye_array(length(rows))] * len(self.model.predictors)
        )
        used = same_row @ abs(self.matrix(rows)) @ scipy.sparse.diags_array(in_terms)
        return cheapest_ordering(
            links + links.T + used.T @ used, [self.spans[k] for k in terms], steps
        )


def _matrix(predictor: LinearPredictor, x: dict[str, np.ndarray]) -> scipy.sparse.sparray:
    terms = (term.matrix(predictor.own(term, x)) for term in predictor.effects)
    return scipy.sparse.hstack([*map(scipy.sparse.csr_array, (predictor.fixed_matrix(x), *terms))])
