"""What every method's compiled programs must be like, checked without a GPU."""

import re
import warnings

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

import tfbayes as tb
from tests.runtime import jobs
from tfbayes.models.target import as_problem
from tfbayes.runtime.compiled import graphs
from tfbayes.runtime.compiled.program import Program

tfd = tfp.distributions


@pytest.fixture(scope="module")
def compiled(unbroken):
    """Each XLA function that the methods run, with the first word of its program's key."""
    found, model, first_call = {}, jobs.model(), Program._first_call

    def watched(self, *args):
        found[self] = "integrate"
        return first_call(self, *args)

    for method in jobs.CALLS:
        unbroken(method)
    proposal = tb.fit_laplace(model, seed=0)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setattr(Program, "_first_call", watched)
        warnings.simplefilter("ignore", tb.InferenceWarning)  # These runs are far too short.
        short = {"num_draws": 8, "num_warmup": 8}
        jobs.call("metropolis_hastings", proposal=proposal, **short)
        jobs.call(
            "metropolis_hastings",
            proposal=lambda p: {name: tfd.Normal(value, 0.1) for name, value in p.items()},
            **short,
        )
        for move in ("nuts", "chees", "delayed"):
            jobs.call("sample", method=move, jit_compile=True, **short)
        for family in ("mean_field", "mixture", "flow"):
            jobs.call("fit_vi", family=family, num_steps=8, batch_size=10)
        for method in (tb.importance_sample, tb.rejection_sample, tb.smc_sample):
            method(model, num_draws=512, seed=0)
        for quasi in (False, True):
            tb.integrate(tf.sin, bounds=(0.0, 1.0), num_draws=512, quasi=quasi, seed=0)
    for key, entry in as_problem(model).cache.entries.items():
        if isinstance(entry, Program):
            found[entry] = str(tf.nest.flatten(key)[0])
    parts = [(name, t.compiled_part) for each, name in found.items() for t in each.traces.values()]
    return [(name, part) for name, part in parts if part.function_def.attr["_XlaMustCompile"].b]


def without_gpu_kernel(concrete):
    """The ops, with their types, that XLA has no GPU kernel for."""

    def serves(kernel, node):
        return kernel.device_type == "XLA_GPU_JIT" and all(
            node.attr[rule.name].type in (0, *rule.allowed_values.list.type)
            for rule in kernel.constraint
            if rule.name in node.attr
        )

    kernels = {op: get_registered_kernels_for_op(op).kernel for op in graphs.op_types(concrete)}
    return {
        node.op
        for node in graphs.nodes(concrete)
        if node.op != "Placeholder" and not any(serves(each, node) for each in kernels[node.op])
    }


def num_constant_arguments(concrete):
    """XLA compiles again for every new value of an argument that it takes as a constant."""
    specs = concrete.structured_input_signature[0]
    places = [isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(specs)]
    assert all(places)
    tensors = [tf.ones(spec.shape, spec.dtype) for spec in tf.nest.flatten(specs)]
    function = tf.function(
        lambda *flat: concrete(*tf.nest.pack_sequence_as(specs, flat)),
        jit_compile=True,
        autograph=False,
    )
    text = function.experimental_get_compiler_ir(*tensors)(stage="hlo")
    parameters = re.findall(r" parameter\(\d+\)", text[text.index("ENTRY") :])
    return len(tensors) + len(concrete.captured_inputs) - len(parameters)


@pytest.mark.slow
def test_every_method_is_compiled(compiled):
    names = {name for name, _ in compiled}
    assert {"walk", "vi", "integrate"} <= names and len(names) >= 9, names


@pytest.mark.slow
def test_every_op_has_an_xla_gpu_kernel(compiled):
    assert [(name, ops) for name, part in compiled if (ops := without_gpu_kernel(part))] == []


def test_an_op_without_a_gpu_kernel_is_noticed():
    concrete = graphs.trace(lambda x: tf.linalg.eigvals(x + 1), np.eye(2))
    assert without_gpu_kernel(concrete) == {"Eig"}


@pytest.mark.slow
def test_no_argument_is_a_compile_time_constant(compiled):
    assert [name for name, part in compiled if num_constant_arguments(part)] == []


def test_an_argument_that_is_a_constant_is_noticed():
    concrete = graphs.trace(
        lambda x, n: x + tf.reduce_sum(tf.ones([n])), np.float32(0), np.int32(0)
    )
    assert num_constant_arguments(concrete) == 1


@pytest.mark.slow
def test_a_hundred_data_sets_of_one_shape_take_one_compile(unbroken):
    unbroken("metropolis_hastings")
    model, rng = jobs.model(), np.random.default_rng(0)
    before, means = (
        (as_problem(model).cache.num_traces, len(as_problem(model).cache.entries)),
        set(),
    )
    for _ in range(100):
        other = model.with_data(jobs.X, jobs.Y + rng.normal(size=20))
        result = jobs.call("metropolis_hastings", other, num_warmup=2, num_draws=2)
        means.add(result.sample_stats["lp"][0, 0])
    assert (
        as_problem(model).cache.num_traces,
        len(as_problem(model).cache.entries),
    ) == before and len(means) == 100


@pytest.mark.parametrize(
    "method, options, remedy",
    [
        (tb.metropolis_hastings, {"num_draws": 1e12}, "thin"),
        (tb.sample, {"num_draws": 1e6, "num_chains": 1e6}, "thin"),
        (tb.importance_sample, {"num_draws": 1e12}, "num_draws"),
        (tb.rejection_sample, {"num_draws": 1e12}, "num_draws"),
        (tb.smc_sample, {"num_draws": 1e12}, "num_draws"),
        (tb.fit_vi, {"num_steps": 1e12}, "num_steps"),
    ],
)
def test_a_request_too_large_for_memory_is_refused_before_any_step(
    steps_run, method, options, remedy
):
    with pytest.raises(tb.ModelError, match=f"GB of memory.*{remedy}"):
        method(jobs.model(), **options)
    assert not steps_run
