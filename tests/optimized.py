"""Holds an optimized function against the original."""

import math
import re

import jax
from harness import quick_compilation, run_only
from jax.extend import core
from unfused import assert_close_trees, random_like

import jaxconv


def steps_of(f, *args):
    """What each call has taken in, without its geometry."""
    rows = jaxconv.explain(jaxconv.optimize(f), *args)
    return [
        re.sub(r"(stride|dilation|padding|groups)=\S+ ?", "", row.options).strip() for row in rows
    ]


def equations(jaxpr):
    for equation in jaxpr.eqns:
        inner = list(core.jaxprs_in_params(equation.params))
        yield from (one for part in inner for one in equations(part)) if inner else [equation]


def image_operations(f, *args):
    """The primitives, but ours, that give an array as large as the last argument."""
    size = args[-1].size
    return {
        equation.primitive.name
        for equation in equations(jax.make_jaxpr(jaxconv.optimize(f))(*args).jaxpr)
        if any(math.prod(variable.aval.shape) >= size for variable in equation.outvars)
    } - {"jaxconv"}


def derivatives(f, orders):
    """The value; with one order its gradients; with two its tangents too."""

    def everything(*args):
        if orders == 0:
            return f(*args)
        results, pull_back = jax.vjp(f, *args)
        tangents = jax.jvp(f, args, jax.device_put(random_like(args)))[1] if orders == 2 else ()
        return results, pull_back(jax.device_put(random_like(results, 1))), tangents

    return everything


def check_same(f, *args, tolerance=5e-5, orders=2, context=""):
    got = run_only("cpu", derivatives(jaxconv.optimize(f), orders), *args)
    want = jax.jit(derivatives(f, orders)).lower(*args).compile(quick_compilation("cpu"))(*args)
    assert_close_trees(got, want, tolerance, context)
