"""Approximate Bayesian inference on TensorFlow, TensorFlow Probability and Keras 3."""

from tfbayes import layers, ops
from tfbayes.assessment.loo import LeaveOneOut, compare
from tfbayes.errors import InferenceError, InferenceWarning, ModelError
from tfbayes.formulas.linear import linear_regression
from tfbayes.formulas.regression import regression
from tfbayes.formulas.shrinkage.horseshoe import horseshoe
from tfbayes.likelihoods.families.custom import Family
from tfbayes.methods.cross_validate import cross_validate
from tfbayes.methods.ensemble import ensemble
from tfbayes.methods.integrate import expectation, integrate
from tfbayes.methods.laplace import fit_laplace
from tfbayes.methods.metropolis import metropolis_hastings
from tfbayes.methods.sample import sample
from tfbayes.methods.vi import fit_vi
from tfbayes.methods.weighted import importance_sample, rejection_sample, smc_sample
from tfbayes.models.joints.model import joint_model
from tfbayes.models.model import Model
from tfbayes.models.target import Target
from tfbayes.networks.keras_predictive import keras_predictive
from tfbayes.networks.model import neural_network
from tfbayes.prediction.predictive import Predictive
from tfbayes.results import impact as _impact  # noqa: F401 (it serves Predictive.impact)
from tfbayes.results.approximation import Approximation
from tfbayes.results.estimate import Estimate
from tfbayes.results.pooling import pool
from tfbayes.results.posterior import Posterior
from tfbayes.runtime.compiled.disk_cache import cache_programs
from tfbayes.runtime.precision import keep_tf32
from tfbayes.series.model import time_series
from tfbayes.storage.load import load
from tfbayes.version import VERSION

__version__ = VERSION

__all__ = [
    "Approximation",
    "Estimate",
    "Family",
    "InferenceError",
    "InferenceWarning",
    "LeaveOneOut",
    "Model",
    "ModelError",
    "Posterior",
    "Predictive",
    "Target",
    "cache_programs",
    "compare",
    "cross_validate",
    "ensemble",
    "expectation",
    "fit_laplace",
    "fit_vi",
    "horseshoe",
    "importance_sample",
    "integrate",
    "joint_model",
    "keep_tf32",
    "keras_predictive",
    "layers",
    "linear_regression",
    "load",
    "metropolis_hastings",
    "neural_network",
    "ops",
    "pool",
    "regression",
    "rejection_sample",
    "sample",
    "smc_sample",
    "time_series",
]
