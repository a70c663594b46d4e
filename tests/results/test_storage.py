import errno
import io
import json
import os
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

import tfbayes as tb
from tests.results import handmade
from tfbayes.models.target import as_problem
from tfbayes.runtime import archive

tfb, tfd = tfp.bijectors, tfp.distributions
X = pd.DataFrame({"dose": [0.0, 1.0, 2.0, 3.0], "site": ["a", "b", "a", "b"]})
Y = np.array([0.1, 1.2, 1.9, 3.4])
KINDS = ["markov", "weighted", "particles", "mean_field", "full_rank", "mixture", "flow"]


@pytest.fixture(scope="module")
def model():
    return tb.linear_regression(X, Y)


def result_of(kind, model):
    fields = {
        "problems": ["A doubt, in µm."],
        "info": {"ess": 20.0, "pareto_k": np.inf, "mode": {"a": np.ones(2)}, "note": None},
        "log_evidence": tb.Estimate(np.float64(-3.5), np.float64(0.25)),
    }
    if kind in KINDS[3:]:
        history = {"loss": np.array([3.0, np.nan]), "loc[coefficients[site=b]]": np.ones(2)}
        return handmade.approximation(model, kind, history=history, **fields)
    columns = np.random.default_rng(0).uniform(size=(2 if kind == "markov" else 1, 12, 4))
    log_weights = columns[..., 1] if kind == "weighted" else None
    dependence = "independent" if kind == "weighted" else kind
    stats = {"lp": columns[..., 0], "diverging": columns[..., 0] > 0.5}
    return handmade.posterior(model, columns, log_weights, dependence, stats, **fields)


@pytest.fixture
def path(model, tmp_path):
    result_of("markov", model).save(tmp_path / "result")
    return tmp_path / "result"


@pytest.mark.parametrize("kind", KINDS)
def test_every_result_comes_back_whole(kind, model, tmp_path):
    saved, path = result_of(kind, model), tmp_path / "any name.bin"
    saved.save(str(path))
    alone, joined = tb.load(path), tb.load(path, model)
    alone.save(path)
    for loaded in (alone, joined, tb.load(path)):
        assert type(loaded) is type(saved) and repr(loaded) == repr(saved)
        pd.testing.assert_frame_equal(loaded.summary(), saved.summary(), check_exact=True)
        np.testing.assert_equal(loaded.info, saved.info)
        assert (loaded.log_evidence.value, loaded.log_evidence.standard_error) == (-3.5, 0.25)
        if isinstance(saved, tb.Posterior):
            for name in ("draws", "log_weights", "sample_stats"):
                np.testing.assert_equal(getattr(loaded, name), getattr(saved, name))
        else:
            pd.testing.assert_frame_equal(loaded.history, saved.history)
            np.testing.assert_equal(loaded.sample(5, seed=0).draws, saved.sample(5, seed=0).draws)
    np.testing.assert_array_equal(joined.predict(X).mean(), saved.predict(X).mean())
    with pytest.raises(tb.ModelError, match=r"load\(path, model="):
        alone.predict(X)
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize(
    "distribution",
    [
        lambda: tfd.Uniform(2.0, [3.0, 5.0]),
        lambda: tfd.Gamma(2.0, 1.0),
        lambda: tfd.InverseGamma(3.0, 1.0),
        lambda: tfd.HalfCauchy(1.0, 2.0),
        lambda: tfd.Pareto(3.0, 2.0),
        lambda: tfd.LogNormal(np.float64(0), 1.0),
        lambda: tfd.Dirichlet([1.0, 2.0, 3.0]),
        lambda: tfd.CholeskyLKJ(3, 2.0),
        lambda: tfd.LKJ(2, 2.0),
        lambda: tfd.WishartTriL(3.0, tf.eye(2)),
    ],
)
def test_common_constraints_are_stored_so_that_a_fit_draws_without_its_model(
    distribution, tmp_path
):
    saved = handmade.approximation(as_problem(distribution()), "mean_field")
    saved.save(tmp_path / "fit")
    loaded = tb.load(tmp_path / "fit").sample(3, seed=0)
    np.testing.assert_array_equal(loaded.draws, saved.sample(3, seed=0).draws)


def test_a_constraint_that_is_code_needs_the_model_to_draw(tmp_path):
    class Exp(tfb.Exp):
        pass

    target = tb.Target(lambda x: -x, 1.0, constraints=Exp())
    saved = handmade.approximation(target, "full_rank")
    saved.save(tmp_path / "fit")
    loaded = tb.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(loaded.summary(), saved.summary())
    with pytest.raises(tb.ModelError, match="model="):
        loaded.sample(3)
    drawn = tb.load(tmp_path / "fit", target).sample(3, seed=0)
    np.testing.assert_array_equal(drawn.draws, saved.sample(3, seed=0).draws)


def test_odd_names_are_never_paths_and_never_collide(tmp_path):
    names = ["../up", "a/b", "a_b", "a b", "a_b_5", "$array", "header", "σ", "file"]
    for chosen in (names, ["$array"]):
        target = tb.Target(lambda p: 0.0, dict.fromkeys(chosen, 0.0))
        saved = handmade.posterior(target, np.arange(len(chosen)).reshape(1, 1, -1))
        saved.save(tmp_path / "odd")
        assert tb.load(tmp_path / "odd").mean() == saved.mean()
        assert not any("/" in name for name in zipfile.ZipFile(tmp_path / "odd").namelist())


@pytest.mark.parametrize(
    "other, message",
    [
        (lambda: tb.linear_regression(X, Y, noise_scale=1), "'noise_scale'.*absent"),
        (lambda: tb.linear_regression(X[["site", "dose"]], Y), "'coefficients'"),
        (lambda: tb.linear_regression(X, Y + [0, 0, 0, 1]), "another log density"),
        (lambda: tb.linear_regression(X, Y, prior_scale=1), "another log density"),
        (lambda: tfd.Normal(0.0, 1.0), "'coefficients'"),
    ],
)
def test_another_model_is_refused(path, other, message):
    with pytest.raises(tb.ModelError, match=message):
        tb.load(path, other())


def test_an_equal_model_made_afresh_is_accepted(path):
    assert tb.load(path, tb.linear_regression(X.copy(), Y.copy())).predict(X).mean().shape == (4,)


def test_a_bare_function_serves_as_the_model_of_a_vector(tmp_path):
    def log_prob(x):
        return -tf.reduce_sum(x * x)

    handmade.posterior(tb.Target(log_prob, np.ones(2)), np.ones((1, 3, 2))).save(tmp_path / "f")
    assert tb.load(tmp_path / "f", log_prob).draws.shape == (1, 3, 2)


def test_numpy_alone_reads_a_file(path, model):
    with np.load(path, allow_pickle=False) as file:
        header = json.loads(file["header"].item())
        draws = file[header["content"]["draws"]["intercept"]["$array"]]
    assert (header["format"], header["version"], header["kind"]) == ("tfbayes", 4, "posterior")
    assert header["library"] == tb.__version__
    np.testing.assert_array_equal(draws, result_of("markov", model).draws["intercept"])


def rewrite(path, change):
    with np.load(path) as file:
        arrays = dict(file)
    header = json.loads(arrays.pop("header").item())
    change(header, arrays)
    with open(path, "wb") as file:
        np.savez(file, header=np.array(json.dumps(header).encode()), **arrays)


def test_a_truncated_file_is_refused_wherever_it_ends(path):
    whole = path.read_bytes()
    for size in range(0, len(whole), 97):
        path.write_bytes(whole[:size])
        with pytest.raises(tb.ModelError, match="truncated"):
            tb.load(path)


def test_a_changed_byte_gives_an_error_or_the_same_result(path):
    whole, expected, refused = path.read_bytes(), tb.load(path), 0
    for place in range(0, len(whole), 11):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            loaded = tb.load(path)
        except tb.ModelError:
            refused += 1
        else:
            np.testing.assert_equal(loaded.draws, expected.draws)
    assert refused > len(whole) / 22


@pytest.mark.parametrize(
    "write",
    [
        lambda file: file.write(b"a,b\n1,2\n"),
        lambda file: np.save(file, np.ones(3)),
        lambda file: np.savez(file, a=np.ones(3)),
        lambda file: np.savez(file, header=np.ones(3)),
        lambda file: np.savez(file, header=np.array(b"[" * 100_000)),
        lambda file: np.savez(file, header=np.array(b'{"format": "other"}')),
        lambda file: zipfile.ZipFile(file, "w").close(),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, write):
    with open(tmp_path / "foreign", "wb") as file:
        write(file)
    with pytest.raises(tb.ModelError, match="not a tfbayes file"):
        tb.load(tmp_path / "foreign")


@pytest.mark.parametrize(
    "kind, change",
    [
        ("markov", lambda h, a: h.update(kind="piece")),
        ("markov", lambda h, a: h["content"].update(draws=None)),
        ("markov", lambda h, a: h["content"].update(info=3)),
        ("markov", lambda h, a: a.pop("draws.intercept")),
        ("markov", lambda h, a: a.update({"draws.intercept": np.zeros((2, 5))})),
        ("markov", lambda h, a: a.update({"draws.intercept": np.full((2, 12), "a")})),
        ("markov", lambda h, a: a.update({"sample_stats.lp": np.zeros(5)})),
        ("weighted", lambda h, a: a.update(log_weights=np.zeros((1, 5)))),
        ("full_rank", lambda h, a: a.update({"fit.loc": np.zeros(9)})),
        ("full_rank", lambda h, a: h["content"].update(family="other")),
        ("full_rank", lambda h, a: h["content"].update(layout=None)),
        (
            "full_rank",
            lambda h, a: h["content"]["layout"]["bijectors"]["noise_scale"].update(name="Inline"),
        ),
    ],
)
def test_contents_that_do_not_fit_together_are_refused_on_loading(model, tmp_path, kind, change):
    result_of(kind, model).save(tmp_path / "result")
    rewrite(tmp_path / "result", change)
    with pytest.raises(tb.ModelError, match="damaged"):
        tb.load(tmp_path / "result")


def test_a_newer_file_asks_for_an_upgrade(path):
    rewrite(path, lambda header, _: header.update(version=5))
    with pytest.raises(tb.ModelError, match="version 5.*Upgrade"):
        tb.load(path)


@pytest.mark.parametrize("size, message", [(10**13, "limit.*max_bytes"), (10**9, "damaged")])
def test_a_declared_size_is_checked_before_memory_is_taken(path, size, message):
    member = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": (size,)}
    np.lib.format.write_array_header_1_0(member, header)
    with zipfile.ZipFile(path, "a") as file:
        file.writestr("large.npy", member.getvalue())
    with pytest.raises(tb.ModelError, match=message):
        tb.load(path)


def test_the_limit_can_be_set(path):
    with pytest.raises(tb.ModelError, match="max_bytes"):
        tb.load(path, max_bytes=100)


def test_nothing_is_unpickled(path, tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    rewrite(path, lambda _, arrays: arrays.update({"draws.intercept": np.array([Marker()])}))
    (tmp_path / "pickle").write_bytes(pickle.dumps(Marker()))
    for each in (path, tmp_path / "pickle"):
        with pytest.raises(tb.ModelError, match="not a tfbayes file"):
            tb.load(each)
    assert not (tmp_path / "unpickled").exists()


def test_a_full_disk_leaves_the_earlier_file_whole(path, model, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(archive.os, "fsync", full)
    with pytest.raises(OSError, match="No space.*earlier file is unchanged"):
        result_of("weighted", model).save(path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_wrong_paths_say_what_is_wrong(path, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        tb.load(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="absent"):
        tb.load(path).save(tmp_path / "absent" / "result")
    with pytest.raises(tb.ModelError, match="holds no result"):
        tb.load(tmp_path)
