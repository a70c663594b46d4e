"""`neural_network`: any Keras 3 network as a Bayesian model."""

from functools import partial
from typing import Any, Self

from tfbayes.data.rows.given import GivenRows, given_rows
from tfbayes.data.rows.streams import is_stream
from tfbayes.errors import ModelError
from tfbayes.models.model import Model, ReadyMadeModel
from tfbayes.models.opening import Unopened, now_or_later
from tfbayes.models.problem import Problem
from tfbayes.models.target import as_problem
from tfbayes.networks.inputs import batch_rank
from tfbayes.networks.problem import NetworkChoices, NetworkProblem
from tfbayes.networks.weights import require_keras, snapshot
from tfbayes.runtime.replicas import Replicas


def neural_network(
    network: Any,
    x: Any,
    y: Any = None,
    *,
    likelihood: Any = "gaussian",
    weights: Any = "auto",
    prior_scale: float | None = None,
    noise_scale: Any = None,
    row_weights: Any = None,
    validation: Any = None,
    num_rows: int | None = None,
) -> Model:
    """A Keras 3 network with uncertain weights, for `fit_laplace`, `fit_vi` or `sample`.

    The network's present values are copied, and none of its variables is ever changed. It runs with
    `training=False`. The parameters are "layer.variable", and "noise_scale" if that is learned.

    Args:
        network: A Sequential, Functional or subclassed model. An unbuilt one is built on `x`.
        x: An array, a DataFrame, a dict or list of them, or a `tf.data.Dataset` or a
            `keras.utils.PyDataset` of `(x, y)` or `(x, y, weight)`, which is streamed if large.
        y: The targets, one a row. For several outputs, a dict or a DataFrame by their names, or a
            list in their order. Classes are integers, one-hot or soft rows, or a Series of labels.
        likelihood: "gaussian"; "lognormal", for a positive `y` whose log the network predicts;
            "heteroscedastic", for outputs that hold the means and then raw scales, with sd
            `softplus(raw)`; "bernoulli"; "categorical"; or a function from the outputs to a TFP
            distribution. Classifiers may end in logits or in their activation.
        weights: Which trainable weights are uncertain: "all", "last_layer", or a list of layers or
            of their names. "auto" takes all up to 100,000 of them, else the last layer's.
            "all_and_state" adds the variables that are not trained, as an `ensemble` may need.
        prior_scale: The sd of a zero-mean normal on every uncertain weight. By default each weight
            tensor has its own, which is learned.
        noise_scale: The sd of the Gaussian noise: one number, or one for each output. By default
            it is learned for each output.
        row_weights: Factors on the rows' log likelihoods. A weight of 3 is the row three times.
        validation: `(x, y)` or a dataset of rows that the network was not trained on. They tune the
            temperature or the noise, and Laplace's prior; make intervals and class sets conformal;
            and join the verdict.
        num_rows: The length of one pass, for a dataset that repeats.
    """
    choices = NetworkChoices(likelihood, weights, prior_scale, noise_scale)
    require_keras(network, "neural_network")
    present = snapshot(network)

    def open_among(replicas: Replicas) -> NetworkProblem:
        given = open_rows(network, x, y, row_weights, validation, num_rows, replicas)
        return NetworkProblem(network, *given, choices, values=present)

    return NetworkModel(now_or_later(x, open_among), network)


def open_rows(
    network: Any,
    x: Any,
    y: Any,
    row_weights: Any,
    validation: Any,
    num_rows: int | None,
    replicas: Replicas | None = None,
) -> tuple[GivenRows, GivenRows | None]:
    """The training rows and the validation rows."""
    rank = batch_rank(network)
    is_pair = isinstance(validation, tuple | list) and len(validation) in (2, 3)
    if not (validation is None or is_pair or is_stream(validation)):
        raise ModelError(
            f"validation must be (x, y) or a dataset, not {type(validation).__name__}. Set aside "
            "rows that the network was not trained on."
        )
    given = given_rows(x, y, row_weights, None, num_rows, rank, replicas, keeps_text=True)
    if validation is None:
        return given, None
    return given, partial(given_rows, x_rank=rank, keeps_text=True)(
        *(validation if is_pair else [validation])
    )


class NetworkModel(ReadyMadeModel):
    def __init__(self, problem: Problem | Unopened, network: Any) -> None:
        super().__init__(problem)
        self._network = network

    def with_data(  # type: ignore[override]
        self,
        x: Any,
        y: Any = None,
        *,
        row_weights: Any = None,
        validation: Any = None,
        num_rows: int | None = None,
    ) -> Self:
        """The model on other data, with the network's weights as they are now.

        Data of the same shapes reuse the compiled programs.
        """
        network, present = self._network, snapshot(self._network)

        def open_among(replicas: Replicas) -> Problem:
            given = open_rows(network, x, y, row_weights, validation, num_rows, replicas)
            return as_problem(self, replicas=replicas).with_data(*given, present)

        return type(self)(now_or_later(x, open_among), network)
