"""Approximate Bayesian inference on TensorFlow, TensorFlow Probability and Keras 3."""

from tfbayes import layers, ops
from tfbayes.errors import InferenceError, InferenceWarning, ModelError
from tfbayes.inference.importance import importance_sample
from tfbayes.inference.integrate import expectation, integrate
from tfbayes.inference.laplace import fit_laplace
from tfbayes.inference.metropolis import metropolis_hastings
from tfbayes.inference.rejection import rejection_sample
from tfbayes.inference.sample import sample
from tfbayes.inference.smc import smc_sample
from tfbayes.inference.vi import fit_vi
from tfbayes.models.model import Model
from tfbayes.models.network import neural_network
from tfbayes.models.regression import linear_regression
from tfbayes.models.target import Target
from tfbayes.results.approximation import Approximation
from tfbayes.results.keras_predictive import keras_predictive
from tfbayes.results.posterior import Posterior
from tfbayes.results.predictive import Predictive
from tfbayes.results.records import Estimate
from tfbayes.results.storage import load

__version__ = "0.1.0"

__all__ = [
    "Approximation",
    "Estimate",
    "InferenceError",
    "InferenceWarning",
    "Model",
    "ModelError",
    "Posterior",
    "Predictive",
    "Target",
    "expectation",
    "fit_laplace",
    "fit_vi",
    "importance_sample",
    "integrate",
    "keras_predictive",
    "layers",
    "linear_regression",
    "load",
    "metropolis_hastings",
    "neural_network",
    "ops",
    "rejection_sample",
    "sample",
    "smc_sample",
]
