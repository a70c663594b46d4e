"""`FormulaModel`: a regression's linear predictors, its priors and its likelihood."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfbayes.annotations import Distribution, Nest, Stored, Values
from tfbayes.data.rows.nests import Batch, as_arrays, censored_sides, length
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.diagnostics.verdict import Diagnostics
from tfbayes.errors import ModelError
from tfbayes.formulas.coordinates.layout import RegressionLayout, stacked, unstacked
from tfbayes.formulas.encoder import TableEncoder
from tfbayes.formulas.linear_predictor import LinearPredictor
from tfbayes.formulas.parameters import conflict, defaults
from tfbayes.formulas.parameters.baseline import Baseline
from tfbayes.formulas.parameters.component import Component, Estimates, Positive
from tfbayes.formulas.parameters.fixed import Cutpoints
from tfbayes.formulas.parameters.priors import Priors
from tfbayes.formulas.parameters.process import Process
from tfbayes.formulas.shrinkage.coefficients import ShrunkCoefficients
from tfbayes.formulas.specification import Specification
from tfbayes.formulas.terms.term import Arrays, Role
from tfbayes.formulas.working_scale import KEY, WorkingScale
from tfbayes.likelihoods.families.family import LINKS, Response
from tfbayes.likelihoods.likelihood import Likelihood, observed_log_prob
from tfbayes.likelihoods.support import check_support
from tfbayes.models.parameters.schema import Schema
from tfbayes.ops import random
from tfbayes.runtime.compiled.program import ProgramCache

# The name of what cross-validation adds to the predictor, and of each row's place in that.
MOVES = "\nmoves"
HORSESHOE = "a horseshoe"


class FormulaModel:
    """A regression. A "channel" is a linear predictor or auxiliary parameter, on its link's scale.

    Args:
        learned: The "encodings" and "priors" of a file, to use in place of today's.

    Attributes:
        given: The table's rows, and `rows` the same once encoded.
        main: The response's linear predictors: one, or one for each class but the first.
        auxiliary: Each of the family's own parameters, as a linear predictor or as a constant.
        typical: A rough estimate of each auxiliary parameter, and of any cutpoints or baseline.
        components: All the parameters, in the order in which they depend on one another.
        sources: What gives each channel.
        feature: If the coefficients and effects are not one Gaussian given a few scales, even
            roughly, the option that makes it so.
    """

    feature: str | None = None

    def __init__(self, spec: Specification, table: Rows, learned: Stored = None) -> None:
        self.spec, self.family, self.cache = spec, spec.family, ProgramCache()
        self.encoder = self._encoder(table, (learned or {}).get("encodings"))
        self.given = replace(table, sample=Given(table.sample.x, self.encoder.y))
        self.rows = self.given.encoded(self.encoder.encode)
        self.priors = Priors(spec.priors, (learned or {}).get("priors"))
        x, weights = as_arrays(self.rows.sample["x"]), self.encoder.training.weights
        self.response = Response(self.rows.sample["y"].numpy(), weights)
        if "trials" in x:
            shares = self.response.y / np.maximum(x["trials"], 1)
            self.response = Response(shares, weights * np.maximum(x["trials"], 1e-9))
        self.typical: dict[str, Nest] = {}
        self.links = {name: LINKS[own.link] for name, own in self.family.parameters.items()}
        self._add_parameters(x, weights)
        self.priors.refuse_unknown()
        if any(isinstance(each.fixed, ShrunkCoefficients) for each in self.predictors):
            self.feature = self.feature or HORSESHOE
        if self.feature and (self.processes or self.family.needs == "scale"):
            raise ModelError(
                f"{self.processes[0].name} cannot go with {self.feature}. Use a smooth instead."
                if self.processes
                else f'family="quantile" cannot go with {self.feature}. Choose another family.'
            )
        if not isinstance(spec.family_name, str):
            own_values = {name: tf.constant(self.typical[name]) for name in self.auxiliary}
            example = self.family.distribution(tf.ones(1, tf.float64), **own_values)
            check_support(example, self.response.y)
        # The classes of a categorical response share an array of intercepts and of coefficients.
        prefixes, fixed = [each.role.prefix for each in self.main], self.main[0].fixed
        is_stacked = fixed and self.family.has_output_per_class
        names = [k.removeprefix(prefixes[0]) for k in fixed.shapes] if fixed and is_stacked else []
        self.stacks = {name: [prefix + name for prefix in prefixes] for name in names}

    def _encoder(self, table: Rows, encodings: Stored) -> TableEncoder:
        return TableEncoder(self.spec, table, encodings)

    def _add_parameters(self, x: Arrays, weights: np.ndarray) -> None:
        priors = self.priors

        def predictor(role: Role) -> LinearPredictor:
            return LinearPredictor(self.encoder.designs[role.key], role, priors, x, weights)

        self.main = [predictor(role) for role in self._main_roles()]
        self.auxiliary: dict[str, LinearPredictor | Positive] = {}
        for name, own in self.family.parameters.items():
            typical = self.typical[name] = np.float64(own.typical(self.response))
            if f"{name} " in self.encoder.designs:
                level = self.links[name].forward(typical)
                role = Role(f"{name} ", f"{name}_", f"{name}_", level, 0.5)
                self.auxiliary[name] = predictor(role)
            else:
                given = priors.given(name, may_be_fixed=True)
                usual = own.prior(tf.constant(typical))
                given = given or (None if own.is_default else usual)
                prior = given or priors.default(name, usual)
                self.auxiliary[name] = constant = Positive(name, prior, not given, None, own.link)
                self.typical[name] = typical if constant.fixed is None else constant.fixed
        self.components: list[Component] = [k for each in self.predictors for k in each.components]
        self.components += [each for each in self.auxiliary.values() if isinstance(each, Positive)]
        if self.family.needs == "cutpoints":
            self.components.append(self._cutpoints())
        if self.family.needs == "baseline":
            is_event = censored_sides(self.rows.sample) < 1
            if "upper" in self.rows.sample:
                is_event |= np.asarray(self.rows.sample["upper"]) > self.response.y
            self._baseline = Baseline(
                Response(self.response.y[is_event], weights[is_event]), priors
            )
            self.components.append(self._baseline)
            self.typical["baseline"] = self._baseline.rough
        if self.family.needs == "scale":
            self.working_scale = self._working_scale(x["fixed"].shape[1])
        self.sources = [*self.main, *self.auxiliary.values()]

    @property
    def predictors(self) -> list[LinearPredictor]:
        return [*self.main, *(k for k in self.auxiliary.values() if isinstance(k, LinearPredictor))]

    @property
    def processes(self) -> list[Process]:
        return [each for each in self.components if isinstance(each, Process)]

    def shared(self, values: Values) -> Nest:
        """The vector that all rows share beside their channels: any cutpoints, or any baseline."""
        return (
            values[needs]
            if (needs := self.family.needs) in ("cutpoints", "baseline")
            else np.zeros(0)
        )

    def class_counts(self) -> np.ndarray:
        """The weight of each class plus one half, so that an empty class has finite log odds."""
        y, weights = self.response
        return np.bincount(y.astype(int), weights, len(self.encoder.classes or ())) + 0.5

    def _main_roles(self) -> list[Role]:
        family = self.family
        if family.classes == "unordered":
            counts, classes = self.class_counts(), self.encoder.classes or []
            levels = zip(classes[1:], np.log(counts[1:] / counts[0]), strict=True)
            return [Role("", f"{name}_", "", level, 1.0, noise=2.0) for name, level in levels]
        level, unit = family.level(self.response)
        if (
            family.needs == "known_sd" and family.link == "identity"
        ):  # The rows may agree by chance.
            unit = np.hypot(unit, np.median(self.rows.sample["x"]["known_sd"]))
        has_intercept = family.needs != "cutpoints"
        noise: float | str = 2.0 if family.link in ("logit", "probit", "cloglog") else 1.0
        has_noise = (
            "noise_scale" in family.parameters and "noise_scale " not in self.encoder.designs
        )
        noise = "noise_scale" if has_noise and family.link == "identity" else noise
        return [Role("", "", "", level, unit, family.link == "identity", has_intercept, noise)]

    def _working_scale(self, num_columns: int) -> WorkingScale:
        if self.processes:
            raise ModelError(
                f'family="quantile" cannot find the width of its intervals beside '
                f"{self.processes[0].name}. Use a smooth, as in s(t), in its place."
            )
        rough = WorkingScale.rough(self.response, num_columns, self.spec.quantile)
        stored = self.priors.defaults.get(KEY)
        return WorkingScale(**stored) if stored else rough

    def _cutpoints(self) -> Cutpoints:
        below = np.cumsum(counts := self.class_counts())[:-1]
        self.typical["cutpoints"] = LINKS[self.family.link].forward(below / counts.sum())
        given = self.priors.given("cutpoints", below.shape)
        prior = given or self.priors.default("cutpoints", defaults.cutpoints())
        fixed = None if self.spec.nonlinear else self.main[0].fixed
        return Cutpoints(self.encoder.classes or [], fixed, prior, given is None)

    def layout(
        self, estimates: Estimates, is_natural: bool = False, without: Collection[Component] = ()
    ) -> RegressionLayout:
        """With `is_natural`, the centred coefficients and the effects are their own coordinates."""
        components = [each for each in self.components if each not in without]
        names = [name for each in components for name in each.shapes]
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise ModelError(f"Two parameters would be called {twice}. Rename that column.")
        classes = [each.role.prefix[:-1] for each in self.main]

        def gathered(member: str, last: Nest) -> Values:
            own = {k: v for each in components for k, v in getattr(each, member).items()}
            own = dict.fromkeys(names, ()) | own if member == "axes" else own
            return stacked(self.stacks, own, lambda k: (*k[0], last))

        axes = {name: list(each) for name, each in gathered("axes", classes).items()}
        schema = Schema(gathered("shapes", len(classes)), False).labelled(axes)
        # Scales and shapes depend on nothing, and the coefficients' coordinates may need the noise.
        order = sorted(components, key=lambda each: not isinstance(each, Positive))
        blocks = [(k.natural_block if is_natural else k.block)(estimates) for k in order]
        return RegressionLayout(schema, gathered("free_shapes", len(classes)), self.stacks, blocks)

    def log_prior(self, values: Values, constants: Nest) -> tf.Tensor:
        values = unstacked(self.stacks, values)
        return sum(each.log_prior(values) for each in self.components)

    def sample_prior(self, count: int, seed: tf.Tensor, constants: Nest) -> Values:
        values: Values = {}
        seeds = random.split(seed, len(self.components))
        pairs, constants = zip(self.components, seeds, strict=True), self.auxiliary.values()
        for each, own in sorted(pairs, key=lambda pair: pair[0] not in constants):
            values |= each.sample_prior(count, own, values)
        return stacked(self.stacks, {k: values[k] for each in self.components for k in each.shapes})

    def check_priors(self, draws: Values) -> Diagnostics:
        draws = unstacked(self.stacks, draws)
        pulls = (pull for each in self.components for pull in each.pulls(draws))
        return conflict.verdict(pulls, "give it a prior of your own in priors")

    def likelihood(self) -> Likelihood:
        def distribution(values: Values, x: Arrays, constants: Nest) -> Distribution:
            eta, own = self._arguments_at(values, x)
            return self.family.distribution(eta, **own)

        def log_prob(values: Values, rows: Batch) -> tf.Tensor:
            return self._log_prob(rows, *self._arguments_at(values, rows["x"]))

        targets = self.encoder.targets
        return Likelihood(distribution, (), (), targets, self.cache, closed_form=log_prob)

    def _arguments_at(self, values: Values, x: Arrays) -> tuple[tf.Tensor, Values]:
        values = unstacked(self.stacks, values)
        own = {name: values.get(name) for name in self.auxiliary}
        for name, each in self.auxiliary.items():
            if isinstance(each, LinearPredictor):
                own[name] = self.links[name].inverse(each(values, x))
        main = [each(values, x) for each in self.main]
        if MOVES in x:
            main[0] += tf.gather(values[MOVES], x[MOVES])
        return self._arguments(main, own, self.shared(values), x)

    def channels(self, values: Values, x: Arrays) -> np.ndarray:
        """The channels' values at one point, as [channel, row]."""
        values = unstacked(self.stacks, values)
        rows = []
        for each in self.sources:
            if isinstance(each, LinearPredictor):
                rows.append(each(values, x))
            else:
                rows.append(np.full(length(x), self.links[each.name].forward(values[each.name])))
        return np.array(rows)

    def slopes(self, channels: Nest, shared: Nest, rows: Batch) -> tuple[float, np.ndarray]:
        """The weighted log likelihood of `rows` at these channels, and its gradient in them."""

        def graph(channels: tf.Tensor, shared: tf.Tensor, rows: Batch) -> tuple:
            main, others = (k := tf.unstack(channels))[: len(self.main)], k[len(self.main) :]
            pairs = zip(self.auxiliary, others, strict=True)
            own = {name: self.links[name].inverse(row) for name, row in pairs}
            terms = self._log_prob(rows, *self._arguments(main, own, shared, rows["x"]))
            total = tf.reduce_sum(terms * rows.get("row_weights", 1))
            return total, tf.gradients(total, channels)[0]

        total, slopes = self.cache.program("slopes", graph, "light")(channels, shared, rows)
        return float(total), slopes.numpy()

    def _arguments(
        self, main: list, own: Values, shared: Nest, x: Arrays
    ) -> tuple[tf.Tensor, Values]:
        """The family's predictor, and its other arguments by name."""
        if (needs := self.family.needs) == "scale":
            scale, own = self.working_scale, {"quantile": self.spec.quantile}
            own |= {"scale": scale.at(x["fixed"]), "smoothing": float(scale.smoothing)}
        elif needs == "baseline":
            own = {needs: shared, "knots": self._baseline.knots}
        elif needs:
            own = own | {needs: shared if needs == "cutpoints" else x[needs]}
        if self.family.has_output_per_class:  # The first class is the baseline.
            return tf.pad(tf.stack(main, -1), [[0, 0], [1, 0]]), own
        return main[0], own

    def _log_prob(self, rows: Batch, eta: tf.Tensor, own: Values) -> tf.Tensor:
        if self.family.log_density and not {"above", "below"} & rows.keys():
            return self.family.log_density(tf.cast(rows["y"], eta.dtype), eta, **own)
        return observed_log_prob(self.family.distribution(eta, **own), rows, False)
