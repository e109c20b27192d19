"""Checks every annotation in the package as the tests run. An int passes for a float, as in mypy."""

import inspect
from functools import partial, wraps

import jaxtyping
from beartype import BeartypeConf, beartype
from jaxtyping import jaxtyped

check = beartype(conf=BeartypeConf(is_pep484_tower=True))


def _checked_once(function=None, **options):
    """Stands in for `jaxtyped`, which binds each call's arguments and checks them twice, at twice the cost."""
    if function is None:
        return partial(_checked_once, **options)
    # beartype would check a generator's arguments late, against its consumer's axes.
    if not inspect.isfunction(function) or inspect.isgeneratorfunction(function):
        return jaxtyped(function, **options)
    checked, own_axes = check(function), jaxtyped("context")

    @wraps(function)
    def call(*arguments, **keywords):
        with own_axes:
            return checked(*arguments, **keywords)

    return call


def install(modules):
    jaxtyping.jaxtyped = _checked_once
    jaxtyping.install_import_hook(modules, "typechecker.check")
