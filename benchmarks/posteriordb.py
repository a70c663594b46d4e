"""Data and reference draws from a clone of posteriordb, and draws scored against them.

NumPy only, so that every contender's environment can import it. All contenders give their
parameters the same names, and `to_reference` maps those to the reference's.
"""

import json
import zipfile
from pathlib import Path

import numpy as np

# Each data set's name, and its model's.
POSTERIORS = {
    "eight_schools": "eight_schools_noncentered",
    "kidiq": "kidscore_momiq",
    "sblrc": "blr",
    "arK": "arK",
    "diamonds": "diamonds",
    "low_dim_gauss_mix": "low_dim_gauss_mix",
    "gp_pois_regr": "gp_pois_regr",
    "garch": "garch11",
    "hmm_example": "hmm_example",
}


# These have data but no reference draws, so they are checked against a peer's.
HIERARCHIES = ("pilots", "irt_2pl", "radon_all", "election88", "traffic_accident_nyc")
# Centred hierarchies of 89 and 65 parameters, on so many of radon_all's counties.
CENTRED = {"centred_intercepts": 85, "centred_slopes": 30}
ELECTION_GROUPS = ("age", "edu", "age_edu", "state", "region_full")


def add_arguments(parser, names=tuple(POSTERIORS)):
    """Add the folder and the choice of posteriors to a command line."""

    def clone(path):
        if not Path(path, "posterior_database").is_dir():
            parser.error(f"{path} is not a clone of posteriordb: it has no posterior_database")
        return str(Path(path).resolve())

    parser.add_argument("folder", type=clone, help="a clone of stan-dev/posteriordb")
    parser.add_argument("--only", nargs="+", choices=names, default=names)


def _read(folder, stem):
    with zipfile.ZipFile(Path(folder, "posterior_database", f"{stem}.json.zip")) as archive:
        return json.loads(archive.read(archive.namelist()[0]))


def load_data(folder, name):
    """The arrays that a model reads, with the response as `y` and indices counted from 0."""
    if name in CENTRED:
        whole = load_data(folder, "radon_all")
        return {key: each[whole["county"] < CENTRED[name]] for key, each in whole.items()}
    raw = {k: np.asarray(v, np.float64) for k, v in _read(folder, f"data/data/{name}").items()}

    def indices(**keys):
        return {new: raw[old].astype(np.int32) - 1 for new, old in keys.items()}

    match name:
        case "pilots":
            return {**indices(group="group_id", scenario="scenario_id"), "y": raw["y"]}
        case "radon_all":
            floor, y = raw["floor_measure"], raw["log_radon"]
            return {**indices(county="county_idx"), "floor": floor, "y": y}
        case "election88":
            black, female = raw["black"], raw["female"]
            x = np.stack(
                [np.ones_like(black), black, female, raw["v_prev_full"], black * female], 1
            )
            return {"x": x, **indices(**{k: k for k in ELECTION_GROUPS}), "y": raw["y"]}
        case "traffic_accident_nyc":
            others = {"exposure": raw["E"], "scaling": raw["scaling_factor"], "y": raw["y"]}
            return indices(node1="node1", node2="node2") | others
        case "kidiq":
            return {"x": raw["mom_iq"], "y": raw["kid_score"]}
        case "sblrc":
            return {"x": raw["X"], "y": raw["y"]}
        case "arK":
            order, y = int(raw["K"]), raw["y"]
            lags = [y[order - lag : -lag] for lag in range(1, order + 1)]
            return {"x": np.stack(lags, axis=1), "y": y[order:]}
        case "diamonds":
            x = raw["X"][:, 1:]
            return {"x": x - x.mean(axis=0), "y": raw["Y"]}
        case "gp_pois_regr":
            return {"x": raw["x"], "y": raw["k"]}
    return {key: raw[key] for key in ("y", "sigma", "sigma1") if key in raw}


def load_reference(folder, name):
    """The reference draws by label, such as `beta[1]`, each [chain, draw]."""
    chains = _read(folder, f"reference_posteriors/draws/draws/{name}-{POSTERIORS[name]}")
    return {label: np.array([chain[label] for chain in chains]) for label in chains[0]}


def _eight_schools(draws, data):
    return {"theta": draws["mu"][..., None] + draws["tau"][..., None] * draws["z"]}


def _gp_pois_regr(draws, data):
    alpha, rho = draws["alpha"][..., None, None], draws["rho"][..., None, None]
    distance = data["x"][:, None] - data["x"]
    kernel = alpha**2 * np.exp(-0.5 * (distance / rho) ** 2) + 1e-10 * np.eye(len(distance))
    return {"f": np.einsum("...ij,...j->...i", np.linalg.cholesky(kernel), draws["z"])}


def _garch(draws, data):
    return {"beta1": (1 - draws["alpha1"]) * draws["share"]}


_DERIVED = {"eight_schools": _eight_schools, "gp_pois_regr": _gp_pois_regr, "garch": _garch}


def to_reference(name, draws, data):
    """Map named [chain, draw, ...] draws to [chain, draw] arrays under the reference's labels."""
    draws = {key: np.asarray(value) for key, value in draws.items()}
    if name in _DERIVED:
        draws |= _DERIVED[name](draws, data)
    labelled = {}
    for key, value in draws.items():
        if value.ndim == 2:
            labelled[key] = value
        else:
            labelled |= {f"{key}[{i + 1}]": value[..., i] for i in range(value.shape[-1])}
    return labelled


def accuracy(labelled, reference, log_weights=None):
    """The worst mean error, in reference sds, and the worst ratio of sds."""
    weights = None if log_weights is None else np.exp(log_weights - np.max(log_weights)).ravel()
    errors, ratios = [], []
    for label, expected in reference.items():
        values = labelled[label].ravel()
        mean = np.average(values, weights=weights)
        errors.append(abs(mean - expected.mean()) / expected.std())
        ratios.append(np.sqrt(np.average((values - mean) ** 2, weights=weights)) / expected.std())
    return worst(errors, ratios)


def worst(errors, ratios):
    """The largest error, and the ratio that is farthest from 1."""
    # np.max and np.argmax let a NaN win, which the built-in max does not.
    return float(np.max(errors)), float(ratios[np.argmax(np.abs(np.subtract(ratios, 1)))])


def is_close(mean_error, sd_ratio):
    """Whether every mean is within 0.1 reference sd, and every sd within 10%."""
    return mean_error <= 0.1 and abs(sd_ratio - 1) <= 0.1
