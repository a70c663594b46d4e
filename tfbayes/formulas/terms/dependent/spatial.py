"""`spatial(area, graph)`: the BYM2 model of Riebler, Sørbye, Simpson and Rue (2016).

Each connected part of the map is scaled and centred by itself, and an island's spatial effect is
independent (Freni-Sterrantino, Ventrucci and Rue, 2018).
"""

import math
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg
import tensorflow as tf

from tfbayes.annotations import Nest, Values
from tfbayes.data.frames import as_pandas
from tfbayes.errors import ModelError
from tfbayes.formulas.coordinates.blocks import Block
from tfbayes.formulas.coordinates.processes import Convolved
from tfbayes.formulas.parameters import defaults
from tfbayes.formulas.parameters.component import Estimates, Positive
from tfbayes.formulas.parameters.effects import Effects
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.formulas.parameters.process import Innovations, Process, white_noise
from tfbayes.formulas.terms.dependent.term import DependentTerm
from tfbayes.formulas.terms.levels import Levels
from tfbayes.formulas.terms.term import Arrays, Role
from tfbayes.prediction.predictor import Groups

MOST_AREAS, MOST_PARTS = 20_000, 200
# A part's spatial effects sum to 0 softly, with this share of the sd that independent ones have.
_SOFTNESS = 0.1
# Keeps the precision invertible before that constraint is added to it.
_RIDGE = 1e-5
_COLUMNS_AT_ONCE = 256


class Spatial(DependentTerm):
    usage = "spatial(area, graph), where graph is a table of neighbouring pairs"

    def learn(self, frame: pd.DataFrame, /, area: Any, graph: Any) -> None:  # type: ignore[override]
        self._area = self.column(area, "The area")
        self.factors, graph = tuple(self._area.names), as_pandas(graph)
        is_table = isinstance(graph, pd.DataFrame | dict | list | tuple | np.ndarray)
        if not is_table or (pairs := pd.DataFrame(graph)).shape[1] != 2:
            raise ModelError(
                "graph must be a table of two columns, with the labels of a pair of neighbours in "
                "each row. From a matrix, take the labels at the places of its nonzero()."
            )
        ends = pd.concat([pairs.iloc[:, 0], pairs.iloc[:, 1]]).rename("graph")
        self._levels = Levels(ends.to_frame())
        self.size = len(self._levels.labels)
        if self.size > MOST_AREAS:
            raise ModelError(f"graph has {self.size:,} areas, past the limit of {MOST_AREAS:,}.")
        codes = np.sort(self._levels.find(ends.to_frame())[0].reshape(2, -1), 0)
        edges = np.unique(codes[:, codes[0] < codes[1]], axis=1)
        if not edges.size:
            raise ModelError("graph has no pair of different areas. Use (1 | area).")
        self._map = _Map(edges, self.size)

    def locate(self, frame: pd.DataFrame, groups: Groups) -> Arrays:
        if groups == "none":
            return {"codes": np.full(len(frame), self.size, np.int32)}
        fault = "an area that is not in graph"
        remedy = "Spell it as graph does, or add its pairs there. Pair an island with itself."
        return {"codes": self._levels.known(self._area.read(frame).to_frame(), fault, remedy)}

    def effects(self, role: Role, priors: Priors, arrays: Arrays, weights: np.ndarray) -> Process:
        scale = self.parameter(role, priors, "scale", defaults.process_scale(role.unit))
        share = self.parameter(role, priors, "share", defaults.share(), link="logit")
        found = BYM2(role.prefix + self.name, self._levels.labels, self._map, scale, share)
        found.guesses = {scale.name: 0.5 * role.unit, share.name: 0.5}
        return found

    def matrix(self, arrays: Arrays) -> scipy.sparse.sparray:
        (found := super().matrix(arrays)).resize(len(arrays["codes"]), 2 * self.size)
        return found

    def draws_at(self, effects: Effects, draws: Arrays, arrays: Arrays, stream: int | None) -> Nest:
        known = draws[effects.name]
        return np.pad(known, [(0, 0), (0, 1)]) if arrays["codes"].max() == self.size else known


class _Map:
    """The intrinsic autoregression on a graph, scaled so that an area's typical variance is 1.

    Attributes:
        weights: For each of the `edges`, 1 over the sd of the difference across it.
        parts: The connected part of each area. `sums` is 1 over the sd of each part's sum.
        log_det: Of the precision, with those sums in it.
    """

    def __init__(self, edges: np.ndarray, size: int) -> None:
        rows, signs = np.tile(np.arange(edges.shape[1]), 2), np.repeat([1.0, -1.0], edges.shape[1])
        differences = scipy.sparse.csr_array((signs, (rows, edges.ravel())), (edges.shape[1], size))
        laplacian = differences.T @ differences
        self.edges, self.parts = edges, scipy.sparse.csgraph.connected_components(laplacian)[1]
        self.counts = counts = np.bincount(self.parts)
        if np.sum(counts > 1) > MOST_PARTS:
            raise ModelError(
                f"graph falls into {np.sum(counts > 1):,} separate parts, past the limit of "
                f"{MOST_PARTS}. Model them as groups."
            )
        # Tying one area of each part to 0 makes it invertible, and leaves differences as they are.
        is_tied = np.isin(np.arange(size), np.unique(self.parts, return_index=True)[1])
        tied = scipy.sparse.csc_array(laplacian + scipy.sparse.diags_array(1.0 * is_tied))
        options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        lu = scipy.sparse.linalg.splu(tied, "MMD_AT_PLUS_A", **options)
        self._root, self._order = lu.L @ scipy.sparse.diags_array(lu.U.diagonal() ** 0.5), lu.perm_r
        self._tied, own = tied, np.empty(size)
        for at in range(0, size, _COLUMNS_AT_ONCE):
            units = np.eye(size, min(_COLUMNS_AT_ONCE, size - at), -at)
            own[at : at + _COLUMNS_AT_ONCE] = lu.solve(units).diagonal(-at)
        with_mean = lu.solve(1 / counts[self.parts])
        variances = np.maximum(own - 2 * with_mean + self.mean(with_mean), 1e-300)
        self._factors = np.exp(np.bincount(self.parts, np.log(variances)) / counts) ** (counts > 1)
        self.weights = np.sqrt(self._factors[self.parts[edges[0]]])
        self.differences = scipy.sparse.diags_array(self.weights) @ differences
        self.sums = np.where(counts > 1, 1 / (_SOFTNESS * np.sqrt(counts)), 1.0)
        by_part = (counts - 1) * np.log(self._factors) + 2 * np.log(counts * self.sums)
        self.log_det = np.log(lu.U.diagonal()).sum() + by_part.sum()

    def mean(self, values: np.ndarray) -> np.ndarray:
        """At each area, the mean over its part. Areas are the first axis."""
        members = scipy.sparse.csr_array(
            (np.ones(len(self.parts)), (self.parts, range(len(values))))
        )
        return ((members @ values).T / self.counts).T[self.parts]

    def from_noise(self, noise: np.ndarray) -> np.ndarray:
        field = scipy.sparse.linalg.splu(self._tied).solve((self._root @ noise.T)[self._order])
        # The tied area's value is standard normal, and independent of all differences.
        level = field[np.unique(self.parts, return_index=True)[1]].T / (self.counts * self.sums)
        return (field - self.mean(field)).T / self._factors[self.parts] ** 0.5 + level[
            :, self.parts
        ]


class BYM2(Process):
    """Each area's whole effect, and the part of it that it shares with its neighbours."""

    def __init__(
        self, name: str, labels: list[str], graph: _Map, scale: Positive, share: Positive
    ) -> None:
        self.name, self.scale, self.parents, self._map = name, scale, [scale, share], graph
        self._smooth, self._share, count = f"{name}_smooth", share, len(labels)
        self.shapes = dict.fromkeys([name, self._smooth], (count,))
        self.axes = {each: [labels] for each in self.shapes}
        same, is_island = scipy.sparse.eye_array(count), graph.counts[graph.parts] == 1
        alone = scipy.sparse.diags_array(np.where(is_island, 1, _RIDGE))
        smooth = scipy.sparse.vstack([graph.differences, alone])
        self._innovations = Innovations(
            scipy.sparse.hstack([same, -same]), scipy.sparse.hstack([0 * smooth, smooth])
        )
        self.pattern, joined = self._innovations.pattern, np.flatnonzero(graph.counts > 1)
        sums = (graph.parts == joined[:, None]) * graph.sums[joined, None]
        self._sums = np.c_[0 * sums, sums]

    def _sds(self, values: Values) -> tuple[Nest, Nest]:
        scale, share = values[self.scale.name], values[self._share.name]
        return scale * (1 - share) ** 0.5, scale * share**0.5

    def entries(self, values: Values) -> np.ndarray:
        return self._innovations.entries(*self._sds(values))

    def block(self, estimates: Estimates) -> Block:
        if not (own := estimates.get(self.name)):
            return super().block(estimates)
        names: Nest = {"name": self.name, "scale": self.scale.name, "share": self._share.name}
        return Convolved({self._smooth: self.shapes[self._smooth]}, **own, **names)

    def own_variance(self, values: Values) -> float:
        return float(self._sds(values)[0] ** 2)

    def constraints(self, values: Values) -> np.ndarray:
        return self._sums / np.asarray(self._sds(values)[1])[..., None, None]

    def log_prior(self, values: Values) -> tf.Tensor:
        graph, smooth, (own_sd, sd) = self._map, values[self._smooth], self._sds(values)
        ends = [tf.gather(smooth, each) for each in graph.edges]
        sums = tf.math.unsorted_segment_sum(smooth, graph.parts, len(graph.counts))
        squares = tf.reduce_sum(tf.square(graph.weights * (ends[0] - ends[1])))
        squares += tf.reduce_sum(tf.square(graph.sums * sums))
        constant = len(graph.parts) * (tf.math.log(sd) + 0.5 * math.log(2 * math.pi))
        own = white_noise(values[self.name] - smooth, own_sd)
        return own + 0.5 * (graph.log_det - squares / tf.square(sd)) - constant

    def from_noise(self, values: Values, noise: np.ndarray) -> np.ndarray:
        (own, shared), (own_sd, sd) = np.split(noise, 2, 1), self._sds(values)
        smooth = sd[:, None] * self._map.from_noise(shared)
        return np.c_[smooth + own_sd[:, None] * own, smooth]
