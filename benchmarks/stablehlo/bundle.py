"""What `export` and `replay` share: the files of a case, and what its records estimate."""

import hashlib
import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "out" / "stablehlo"
# The steps whose results are compared with TensorFlow's. Later ones amplify rounding.
CHECKED_STEPS = 2


def save(folder, name, module, facts, **groups):
    """`groups` are lists of arrays. Each is named by its content, so cases share their data."""

    def stored(array):
        array = np.asarray(array)
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes())
        np.save(folder / (file := f"{digest.hexdigest()[:16]}.npy"), array)
        return file

    folder.mkdir(parents=True, exist_ok=True)
    files = {group: [stored(array) for array in arrays] for group, arrays in groups.items()}
    (folder / f"{name}.mlir").write_text(module)
    (folder / f"{name}.json").write_text(json.dumps({"facts": facts, "files": files}))


def load(path):
    case = json.loads(path.read_text())
    groups = {k: [np.load(path.parent / file) for file in v] for k, v in case["files"].items()}
    return case["facts"], groups


def points(records):
    """As [step, batch, number]: the chains' positions, or the means and sds of VI's family."""
    return records["position"] if "position" in records else records["row"][..., 1:]


def moments(blocks):
    """The posterior's means and sds in the flat coordinates, from the records of some blocks."""
    rows = np.concatenate([points(records) for records in blocks], dtype=np.float64)
    mean = rows.mean((0, 1))
    return (mean, rows.std((0, 1))) if "position" in blocks[0] else np.split(mean, 2)
