"""The posteriors and the formulas as Stan programs, with their data."""

import numpy as np
import pandas as pd

from benchmarks.posteriordb import ELECTION_GROUPS

_SCALES = "real<lower=0> sigma_a, sigma_b, sigma_y; real mu_a, mu_b;"
_HYPERPRIORS = "[mu_a, mu_b] ~ normal(0, 10); [sigma_a, sigma_b, sigma_y] ~ std_normal();"
_ELECTION_EFFECTS = " + ".join(f"(sigma_{k} * z_{k})[{k}]" for k in ELECTION_GROUPS)

# The parameters and the model of each. `program` declares the data.
POSTERIORS = {
    "eight_schools": (
        "real mu; real<lower=0> tau; vector[8] z;",
        "mu ~ normal(0, 5); tau ~ cauchy(0, 5); z ~ std_normal(); y ~ normal(mu + tau * z, sigma);",
    ),
    "kidiq": (
        "vector[2] beta; real<lower=0> sigma;",
        "sigma ~ cauchy(0, 2.5); y ~ normal(beta[1] + beta[2] * x, sigma);",
    ),
    "sblrc": (
        "vector[5] beta; real<lower=0> sigma;",
        "beta ~ normal(0, 10); sigma ~ normal(0, 10); y ~ normal_id_glm(x, 0, beta, sigma);",
    ),
    "arK": (
        "real alpha; vector[5] beta; real<lower=0> sigma;",
        """alpha ~ normal(0, 10); beta ~ normal(0, 10); sigma ~ cauchy(0, 2.5);
        y ~ normal_id_glm(x, alpha, beta, sigma);""",
    ),
    "diamonds": (
        "real a; vector[24] b; real<lower=0> sigma;",
        """b ~ std_normal(); a ~ student_t(3, 8, 10); sigma ~ student_t(3, 0, 10);
        y ~ normal_id_glm(x, a, b, sigma);""",
    ),
    "low_dim_gauss_mix": (
        "ordered[2] mu; vector<lower=0>[2] sigma; real<lower=0, upper=1> theta;",
        """mu ~ normal(0, 2); sigma ~ normal(0, 2); theta ~ beta(5, 5);
        for (n in 1:size(y)) target += log_mix(
            theta, normal_lpdf(y[n] | mu[1], sigma[1]), normal_lpdf(y[n] | mu[2], sigma[2]));""",
    ),
    "gp_pois_regr": (
        "real<lower=0> rho, alpha; vector[11] z;",
        """rho ~ gamma(25, 4); alpha ~ normal(0, 2); z ~ std_normal();
        matrix[11, 11] kernel = add_diag(gp_exp_quad_cov(to_array_1d(x), alpha, rho), 1e-10);
        y ~ poisson_log(cholesky_decompose(kernel) * z);""",
    ),
    "garch": (
        """real mu; real<lower=0> alpha0; real<lower=0, upper=1> alpha1;
        real<lower=0, upper=1 - alpha1> beta1;""",
        """vector[size(y)] v; v[1] = square(sigma1);
        for (t in 2:size(y)) v[t] = alpha0 + alpha1 * square(y[t - 1] - mu) + beta1 * v[t - 1];
        y ~ normal(mu, sqrt(v));""",
    ),
    "hmm_example": (
        "simplex[2] theta1, theta2; positive_ordered[2] mu;",
        """mu ~ normal([3, 10], 1);
        vector[2] from1 = log(theta1), from2 = log(theta2), seen = -0.5 * square(y[1] - mu);
        for (t in 2:size(y))
            seen = log_sum_exp(seen[1] + from1, seen[2] + from2) - 0.5 * square(y[t] - mu);
        target += log_sum_exp(seen);""",
    ),
    "pilots": (
        f"{_SCALES} vector[5] a; vector[8] b;",
        f"""{_HYPERPRIORS} a ~ normal(mu_a, sigma_a); b ~ normal(mu_b, sigma_b);
        y ~ normal(a[group] + b[scenario], sigma_y);""",
    ),
    "irt_2pl": (
        """real<lower=0> sigma_theta, sigma_a, sigma_b; real mu_b;
        vector[100] theta; vector[20] log_a, b;""",
        """[sigma_theta, sigma_a, sigma_b] ~ cauchy(0, 2); mu_b ~ normal(0, 5);
        theta ~ normal(0, sigma_theta); log_a ~ normal(0, sigma_a); b ~ normal(mu_b, sigma_b);
        for (i in 1:20) y[i] ~ bernoulli_logit(exp(log_a[i]) * (theta - b[i]));""",
    ),
    "radon_all": (
        f"{_SCALES} vector[max(county)] a_raw, b_raw;",
        f"""{_HYPERPRIORS} a_raw ~ std_normal(); b_raw ~ std_normal();
        vector[max(county)] a = mu_a + sigma_a * a_raw, b = mu_b + sigma_b * b_raw;
        y ~ normal(a[county] + on_floor .* b[county], sigma_y);""",
    ),
    "election88": (
        "vector[5] beta;"
        + "".join(f"real<lower=0> sigma_{k}; vector[max({k})] z_{k};" for k in ELECTION_GROUPS),
        "beta ~ normal(0, 100);"
        + "".join(f"sigma_{k} ~ std_normal(); z_{k} ~ std_normal();" for k in ELECTION_GROUPS)
        + f"y ~ bernoulli_logit_glm(x, {_ELECTION_EFFECTS}, beta);",
    ),
    "traffic_accident_nyc": (
        "real beta0; real<lower=0> sigma; real<lower=0, upper=1> rho; vector[size(y)] theta, phi;",
        """beta0 ~ std_normal(); theta ~ std_normal(); sigma ~ std_normal(); rho ~ beta(0.5, 0.5);
        target += -0.5 * dot_self(phi[node1] - phi[node2]); sum(phi) ~ normal(0, 0.001 * size(y));
        vector[size(y)] mixed = sqrt(1 - rho) * theta + sqrt(rho / scaling) * phi;
        y ~ poisson_log(log(exposure) + beta0 + sigma * mixed);""",
    ),
}
_OF_COUNTS = ("gp_pois_regr", "irt_2pl", "election88", "traffic_accident_nyc")
_LIKELIHOODS = {
    "gaussian": "normal_id_glm(x, eta, beta, own)",
    "bernoulli": "bernoulli_logit_glm(x, eta, beta)",
    "binomial": "binomial_logit(trials, eta + x * beta)",
    "poisson": "poisson_log_glm(x, eta, beta)",
    "negative_binomial": "neg_binomial_2_log_glm(x, eta, beta, own)",
}


def program(parameters, model, data):
    def declared(name, value):
        sizes = f"[{', '.join(map(str, value.shape))}]"
        if value.dtype.kind == "i":
            return f"array{sizes} int {name};"
        return f"{('real', 'vector' + sizes, 'matrix' + sizes)[value.ndim]} {name};"

    declarations = " ".join(declared(name, np.asarray(value)) for name, value in data.items())
    return f"data {{ {declarations} }} parameters {{ {parameters} }} model {{ {model} }}", data


def posterior(name, data):
    """The program and its data, whose indices count from 1."""
    data = {k.replace("floor", "on_floor"): v + (v.dtype.kind == "i") for k, v in data.items()}
    if name in _OF_COUNTS:
        data["y"] = data["y"].astype(int)
    return program(*POSTERIORS[name], data)


def formula(case, table, is_centred):
    """A `Case` on standardised columns, as its users are advised to write it."""
    family, y = case.options.get("family", "gaussian"), table[case.formula.split()[0]].to_numpy()
    x = np.zeros((len(y), 0))
    if columns := [table[k].astype(str) if k in case.factors else table[k] for k in case.fixed]:
        x = pd.get_dummies(pd.concat(columns, axis=1), drop_first=True).to_numpy(float)
    data = {"x": np.c_[np.ones(len(y)), (x - x.mean(0)) / x.std(0)]}
    data["y"] = (y - y.mean()) / y.std() if family == "gaussian" else y
    data["offsets"] = np.log(table[case.exposure].to_numpy()) if case.exposure else 0.0 * y
    if family == "binomial":
        data["trials"] = table[case.options["trials"]].to_numpy()
    parameters, model, terms = "vector[cols(x)] beta;", "beta ~ normal(0, 5);", ["offsets"]
    if "own" in _LIKELIHOODS[family]:
        parameters, model = parameters + "real<lower=0> own;", model + "own ~ exponential(1);"
    for at, (factor, slope) in enumerate(case.groups):
        data[f"g{at}"] = pd.factorize(table[factor])[0] + 1
        scaled = "" if is_centred else f"<multiplier=s{at}>"
        parameters += f"real<lower=0> s{at}; vector{scaled}[max(g{at})] u{at};"
        model += f"s{at} ~ normal(0, 2.5); u{at} ~ normal(0, s{at});"
        terms.append(f"u{at}[g{at}]" + (f" .* z{at}" if slope else ""))
        if slope:
            data[f"z{at}"] = (table[slope] / table[slope].std()).to_numpy()
    model += f"vector[rows(x)] eta = {' + '.join(terms)}; y ~ {_LIKELIHOODS[family]};"
    return program(parameters, model, data)


def series(case, is_centred):
    """A structural time series with its states as parameters, under about our default priors."""
    count, unit = len(case.y), case.y.std()
    data = {"y": case.y - case.y.mean(), "unit": np.float64(unit)}
    parameters = f"real start; real<lower=0> noise, step; vector[{count}] a;"
    model = "start ~ normal(0, 10 * unit); noise ~ exponential(1 / unit);"
    model += f"step ~ normal(0, 2.5 * unit); vector[{count}] drift = rep_vector(0, {count});"
    if case.has_slope:
        parameters += f"real first; real<lower=0> bend; vector[{count}] b;"
        model += (
            f"first ~ normal(0, unit); bend ~ lognormal(log(unit * sqrt(3.0 / {count**3})), 3);"
        )
        model += "b ~ std_normal(); drift = first + bend * cumulative_sum(b);"
    if is_centred:
        model += f"a ~ normal(append_row(start, head(a, {count - 1})) + drift, step);"
        model += f"vector[{count}] mu = a;"
    else:
        model += f"a ~ std_normal(); vector[{count}] mu = start + cumulative_sum(drift + step * a);"
    if period := case.period:
        # The effects are a fixed matrix times the first ones and the noise of the sums.
        sums = np.tri(count) - np.tri(count, k=-period)
        sums[: period - 1] = np.eye(period - 1, count)
        data["seasons"], rest = np.linalg.inv(sums), count - period + 1
        parameters += f"real<lower=0> wander; vector[{period - 1}] c; vector[{rest}] d;"
        model += "wander ~ normal(0, 2.5 * unit); c ~ normal(0, 5 * unit); d ~ std_normal();"
        model += "mu += seasons * append_row(c, wander * d);"
    if case.columns is not None:
        data["x"] = (case.columns - case.columns.mean(0)) / case.columns.std(0)
        parameters += f"vector[{case.columns.shape[1]}] beta;"
        model += "beta ~ normal(0, 10 * unit); mu += x * beta;"
    return program(parameters, model + "y ~ normal(mu, noise);", data)
