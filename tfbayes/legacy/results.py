"""Results of formats 1 to 3, which knew their model by its density at two flat points."""

from tfbayes.annotations import Stored
from tfbayes.legacy.verdict_codes import code_of
from tfbayes.models.probe import log_prob_at
from tfbayes.models.problem import Problem
from tfbayes.runtime.checkpoints.identity import is_close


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
