"""Results of formats 1 to 3, which knew their model by its density at two flat points."""

from tfbayes.annotations import Stored
from tfbayes.diagnostics.verdict import Code
from tfbayes.models.probe import log_prob_at
from tfbayes.models.problem import Problem
from tfbayes.runtime.checkpoints.identity import is_close

# The earliest files hold a verdict's sentences without codes. The first phrase that matches counts.
_PHRASES: dict[str, Code] = {
    "The chains are stuck": "stuck",
    "The chains have not converged": "r_hat",
    "The chains mix too slowly": "low_ess",
    "The weights leave an effective sample size": "low_ess",
    "The log density was NaN": "invalid_density",
    "transitions diverged": "divergences",
    "of the last moves diverged": "divergences",
    "trajectories were cut off": "max_trajectory",
    "The energy mixes slowly": "energy",
    "has run out of precision": "precision",
    "The fit does not match": "fit_mismatch",
    "Pareto k is": "pareto_k",
    "too few to judge": "too_few_draws",
    "The run reached its cap": "ess_target",
    "The run was interrupted": "interrupted",
    "The run stopped early": "interrupted",
    "The proposal does not cover": "uncovered_support",
    "The draws miss part": "missed_mass",
    "normalized=True, but": "not_normalized",
    "groups of particles disagree": "particles_disagree",
    "fn was NaN or infinite": "invalid_values",
    "points carry the estimate": "few_points",
    "The fit lies wholly outside": "fit_outside_support",
    "VI has not converged": "not_converged",
    "The loss or its gradient was NaN": "invalid_loss",
    "The fit has collapsed": "collapsed",
    "no better than a constant": "untrained",
}


def code_of(sentence: str) -> Code:
    return next((code for phrase, code in _PHRASES.items() if phrase in sentence), "unknown")


def upgraded(content: Stored) -> Stored:
    """The content as format 4 has it. Its "model" is the old probe, which has no "values"."""
    if "model" in content:
        return content
    absent: Stored = {"unchecked": [], "calibration": None, "linearised": None}
    codes = content.get("codes") or [*map(code_of, content["problems"])]
    return absent | content | {"codes": codes, "model": content["probe"]}


def matches(problem: Problem, probe: Stored) -> bool:
    points = probe["points"]
    is_as_wide = points.shape[1] == problem.layout.size
    return is_as_wide and is_close(log_prob_at(problem, points), probe["log_prob"])
