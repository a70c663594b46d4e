"""`neural_network`: any Keras 3 network as a Bayesian model."""

from typing import Any, Self

from tfbayes.data.rows.opening import open_rows
from tfbayes.data.rows.rows import Given, Rows
from tfbayes.data.rows.streams import is_dataset
from tfbayes.errors import ModelError
from tfbayes.models.model import Model
from tfbayes.models.problem import Problem
from tfbayes.models.target import hold, problem_of
from tfbayes.networks.network import NetworkChoices
from tfbayes.networks.problem import bind, network_problem
from tfbayes.networks.reading.inputs import batch_rank
from tfbayes.networks.weights import require_keras, weight_values
from tfbayes.runtime.replicas import Replicas


def neural_network(
    network: Any,
    x: Any,
    y: Any = None,
    *,
    likelihood: Any = "auto",
    weights: Any = "auto",
    prior_scale: float | None = None,
    prior: Any = None,
    noise_scale: Any = None,
    row_weights: Any = None,
    censored: Any = None,
    validation: Any = None,
    num_rows: int | None = None,
) -> Model:
    """A Keras 3 network with uncertain weights, for `fit_laplace`, `fit_vi` or `sample`.

    The network's present values are copied, and none of its variables is ever changed. It runs with
    `training=False`. The parameters are "layer.variable", and the family's, as "noise_scale".

    Args:
        network: A Sequential, Functional or subclassed model. An unbuilt one is built on `x`.
        x: An array, a DataFrame, a dict or list of them, or a `tf.data.Dataset` or a
            `keras.utils.PyDataset` of `(x, y)` or `(x, y, weight)`, which is streamed if large.
        y: The targets, one a row. For several outputs, a dict or a DataFrame by their names, or a
            list in their order. Classes are integers, one-hot or soft rows, or a Series of labels.
        likelihood: "auto" is that of the compiled loss, and Gaussian without one. Otherwise
            "gaussian"; "lognormal", for a positive `y` whose log the network predicts;
            "heteroscedastic", for outputs that hold the means and then raw scales, with sd
            `softplus(raw)`; "multivariate_gaussian", whose noise is correlated across the outputs;
            "bernoulli"; "categorical"; another family of `regression`, such as "poisson" or
            "ordinal"; a `Family`; or a function from the outputs to a TFP distribution. A network
            may end in the linear predictor, such as logits, or in probabilities or a positive mean.
        weights: Which trainable weights are uncertain: "all", "last_layer", or a list of layers or
            of their names. "auto" takes all if up to 100,000 lie outside embeddings, and else the
            embeddings and the last layer.
            "all_and_state" adds the variables that are not trained, as an `ensemble` may need.
        prior_scale: The sd of a zero-mean normal on every uncertain weight. By default each weight
            tensor has its own, which is learned.
        prior: In place of that, a result for this network on earlier rows, or its `distribution`.
        noise_scale: The sd of the Gaussian noise: one number, or one for each output. By default
            it is learned for each output.
        row_weights: Factors on the rows' log likelihoods. A weight of 3 is the row three times.
        censored: For a `y` of one number a row, such as a time, as for `Model`.
        validation: `(x, y)` or a dataset of rows that the network was not trained on. They tune the
            temperature or the noise, and Laplace's prior; make intervals and class sets conformal;
            and join the verdict.
        num_rows: The length of one pass, for a dataset that repeats.
    """
    choices = NetworkChoices(likelihood, weights, prior_scale, noise_scale, prior=prior)
    require_keras(network, "neural_network")
    present = weight_values(network)

    def build(replicas: Replicas) -> Problem:
        given = Given(x, y, row_weights, censored)
        rows = open_both(network, given, validation, num_rows, replicas)
        return network_problem(network, *rows, choices, present)

    return hold(NetworkModel(network), build, x)


def open_both(
    network: Any, given: Given, validation: Any, num_rows: Any, replicas: Replicas | None = None
) -> tuple[Rows, Rows | None]:
    """Open the training rows and any validation rows."""
    rank = batch_rank(network)
    is_pair = isinstance(validation, tuple | list) and len(validation) in (2, 3)
    if not (validation is None or is_pair or is_dataset(validation)):
        raise ModelError(
            f"validation must be (x, y) or a dataset, not {type(validation).__name__}. Set aside "
            "rows that the network was not trained on."
        )
    rows = open_rows(given, num_rows, replicas, rank, keeps_text=True)
    if validation is None:
        return rows, None
    held_out = Given(*validation) if is_pair else Given(validation)
    return rows, open_rows(held_out, x_rank=rank, keeps_text=True)


class NetworkModel(Model):
    """The `Model` that `neural_network` returns."""

    def __init__(self, network: Any) -> None:
        self._network = network

    def with_data(  # type: ignore[override]
        self,
        x: Any,
        y: Any = None,
        *,
        row_weights: Any = None,
        censored: Any = None,
        validation: Any = None,
        num_rows: int | None = None,
    ) -> Self:
        """The model on other data, with the network's weights as they are now.

        Data of the same shapes reuse the compiled programs.
        """
        network, present = self._network, weight_values(self._network)

        def build(replicas: Replicas) -> Problem:
            given = Given(x, y, row_weights, censored)
            rows = open_both(network, given, validation, num_rows, replicas)
            return bind(problem_of(self, replicas).structure, *rows, present)

        return hold(type(self)(network), build, x)
