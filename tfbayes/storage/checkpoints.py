"""Opening a checkpoint folder: finding the problem as it was when the run began."""

import os

from tfbayes.inference.core.run import Resumption
from tfbayes.legacy import checkpoints as legacy_checkpoints
from tfbayes.models.problem import Problem
from tfbayes.runtime.checkpoints.folder import stored_identity
from tfbayes.runtime.replicas import Replicas
from tfbayes.storage.load import read_result, restored


def open_checkpoint(
    folder: str | os.PathLike | None, problem: Problem, replicas: Replicas
) -> Resumption:
    stored = stored_identity(folder, replicas)
    found = Resumption(problem, folder, stored, lambda path: read_result(path, problem))
    if stored and "learned" not in stored:
        return legacy_checkpoints.resumed(found, replicas)
    return found._replace(problem=restored(problem, stored.get("learned")))
