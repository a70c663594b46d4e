"""Adding rows to a network's Laplace fit, which stands in for the rows before them.

The network stays linear about the weights of the first fit. Under Gaussian noise and full curvature
the update is then exact. Otherwise a few old rows show how far it is from a fit of them all.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tfbayes.data.rows import nests
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.diagnostics.verdict import Diagnostics, Doubt
from tfbayes.errors import ModelError
from tfbayes.inference.core.run import Run
from tfbayes.networks.heads import NOISE
from tfbayes.networks.laplace import drift
from tfbayes.networks.laplace.advance import Advance, advance
from tfbayes.networks.laplace.hyperparameters import prior_factor
from tfbayes.networks.linearised.jacobian import Linearisation
from tfbayes.networks.linearised.surrogate import Linearised
from tfbayes.networks.model import open_both
from tfbayes.networks.network import BayesianNetwork
from tfbayes.networks.problem import with_rows_added
from tfbayes.networks.validation.calibrate import calibrated
from tfbayes.results.approximation import Approximation
from tfbayes.results.base import internals
from tfbayes.results.estimate import Estimate
from tfbayes.results.report import Report
from tfbayes.runtime.replicas import Replicas

# Beside an earlier fit that is the prior, a prior of this many times its sds counts for nothing.
_FLAT = 1e3
_UNCHECKED = (
    "The prior stands for the earlier rows only near its mean, and this model does not have them. "
    "The earlier result's update checks that."
)
_JUDGED_ANEW = ("coverage", "calibration", "constraint", "linearisation")


def update_network_laplace(
    result: Approximation, x: Any, y: Any = None, row_weights: Any = None
) -> Approximation:
    """The fit with these rows added. The caller announces its verdict."""
    report, fitted = internals(result)
    fit = fitted.surrogate
    assert report.problem and isinstance(fit, Linearised)
    network, info = report.problem.structure, report.info
    given = open_both(network.weights.network, Given(x, y, row_weights), None, None)[0]
    rows = _encoded(network, given)
    if "added_rows" not in info and network.prior is None and not network.is_linear:
        fit = replace(fit, centre=fit.loc)
    if network.prior is None:
        scales = np.array([info["prior_scale"][name] for name in network.weights.shapes])
    else:
        scales = _flat_scales(network, fit)
    # A prior that was narrowed to suit predictions is no longer the evidence's choice.
    learns_scales = network.prior_scale is None and info.get("prior_shrinkage") == 1
    found = advance(network, fit, scales, learns_scales, rows)

    num_before = info.get("num_rows", network.rows.count)
    holds_all = network.prior is None and network.rows.count == num_before
    error = math.hypot(info.get("update_error", 0.0), drift.error_of(found.move, holds_all))
    problem = with_rows_added(report.problem, given, rows)
    info = info | {"num_rows": num_before + rows.count, "update_error": error}
    info["added_rows"] = info.get("added_rows", 0) + rows.count
    info["curvature_rows"] += rows.count
    if network.prior is None:
        info["prior_scale"] = dict(zip(network.weights.shapes, found.scales.tolist(), strict=True))

    earlier = map(Doubt, report.diagnostics.codes, report.diagnostics.problems)  # type: ignore[arg-type]
    doubts = [each for each in earlier if each.code not in _JUDGED_ANEW]
    doubts += drift.doubts(problem.structure, found.fit, found.move, error)
    num_first = (problem.learned or {}).get("first_rows", problem.num_rows)
    doubts += drift.of_errors(problem.structure, found.fit, num_first)
    notes = report.diagnostics.unchecked + drift.notes(problem.num_rows, info["num_rows"])
    verdict = Diagnostics(tuple(dict.fromkeys(doubts)), tuple(dict.fromkeys(notes)))
    assert report.log_evidence
    evidence = Estimate(report.log_evidence.value + found.gain, np.float64(np.nan), verdict)
    signature = report.signature and report.signature | {"learned": problem.learned}
    report = replace(report, problem=problem, info=info, diagnostics=verdict, signature=signature)
    return _finished(replace(report, log_evidence=evidence), found)


def laplace_from_prior(
    run: Run[BayesianNetwork], curvature: str, num_rows: int | None
) -> Approximation:
    """`fit_laplace` of a network whose prior is an earlier fit: that fit, with the rows added."""
    network, prior = run.problem.structure, run.problem.structure.prior
    assert prior
    if num_rows is not None or curvature not in ("auto", prior.curvature):
        raise ModelError(
            f"With an earlier fit as the prior, the curvature has its form, {prior.curvature!r}, "
            "and is summed over all rows. Leave out curvature and curvature_rows."
        )
    if prior.centre is None and not network.is_linear:
        prior = replace(prior, centre=prior.loc)
    found = advance(network, prior, _flat_scales(network, prior), False, network.rows)
    info = network.facts | {"curvature_rows": network.rows.count}
    doubts = drift.doubts(network, found.fit, found.move, 0.0)
    doubts += drift.of_errors(network, found.fit, 0)
    notes = () if network.head.is_gaussian and found.fit.joined else (_UNCHECKED,)
    return _finished(run.report(doubts, info, (found.gain, math.nan), None, notes), found)


def _encoded(network: BayesianNetwork, given: Rows) -> Rows:
    rows = given.encoded(network.encoder.encode)
    nests.require_some_weight(nests.row_weights(rows.sample))
    old, new = (each.sample["x"] for each in (network.rows, rows))
    shapes = [[tuple(part.shape[1:]) for part in tf.nest.flatten(k)] for k in (old, new)]
    if shapes[0] != shapes[1]:
        raise ModelError(
            f"The new rows of x have the shapes {shapes[1]}, and the earlier ones {shapes[0]}. "
            "Give them the same form, with a first axis even for one row."
        )
    return rows


def _flat_scales(network: BayesianNetwork, fit: Linearised) -> np.ndarray:
    variances = network.layout.free.from_columns(fit.moments()[1])
    return _FLAT * np.sqrt([variances[name].max() for name in network.weights.shapes])


def _finished(report: Report, found: Advance) -> Approximation:
    assert report.problem
    network, fit = report.problem.structure, found.fit
    around = Linearisation(network, fit.loc, fit.joined)
    info = {k: v for k, v in report.info.items() if k != "shortcut_error"}
    info |= {"family": f"linearised, {fit.curvature} curvature", "curvature": fit.curvature}
    if network.prior is None:
        info["effective_parameters"] = found.determined
    noise = np.exp(around.values[NOISE]) if network.learns_noise else network.noise_scale
    info |= {} if noise is None else {NOISE: noise[()]}
    spread = prior_factor(around, lambda _: fit, noise, Replicas(), False)[1]
    result = Approximation(replace(report, info=info, calibration=None), fit, network.layout)
    return calibrated(result, network, spread)
