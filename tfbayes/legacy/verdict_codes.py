"""Codes for the verdicts in files that hold sentences only, as the earliest of format 1 do."""

from tfbayes.diagnostics.verdict import Code

# Frozen: these are the old sentences, whatever today's checks say. The first match counts.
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
