"""Checks the package's annotations, shapes included, as the tests run. An int passes for a float, as in mypy.

Under `--all` every call is checked. The core run, to be quick, checks each test's first calls of each function.
"""

import inspect
from collections import Counter
from dataclasses import is_dataclass
from functools import cache, partial, wraps

import jaxtyping
from beartype import BeartypeConf, beartype
from jaxtyping import jaxtyped

FIRST_CALLS = 8
# tiers.py lifts the limit under --all, and conftest.py clears the counts before each test.
limit: float = FIRST_CALLS
calls = Counter()
check = beartype(conf=BeartypeConf(is_pep484_tower=True))


def _within_limit(function, make_checked):
    """Calls a checked form of the function until this test has called it `limit` times, and then the function."""
    # Most functions never run in a given process, and beartype is slow to prepare one.
    checked = cache(make_checked)
    own_axes = jaxtyped("context")
    # The closures of one definition share a count. A code object's hash is slow, and is not remembered.
    key = id(function.__code__)

    @wraps(function)
    def call(*arguments, **keywords):
        calls[key] += 1
        if calls[key] > limit:
            return function(*arguments, **keywords)
        with own_axes:
            return checked()(*arguments, **keywords)

    return call


def _checking(target=None, **options):
    """Stands in for `jaxtyped`, which binds each call's arguments and checks them twice, at twice the cost."""
    if target is None:
        return partial(_checking, **options)
    if inspect.isclass(target):
        if is_dataclass(target) and "__init__" in vars(target):
            target.__init__ = _within_limit(target.__init__, partial(jaxtyped, target.__init__, **options))
        return target
    if inspect.isgeneratorfunction(target):
        # beartype would check a generator's arguments late, against its consumer's axes.
        return _within_limit(target, partial(jaxtyped, target, **options))
    if inspect.isfunction(target):
        return _within_limit(target, partial(check, target))
    return jaxtyped(target, **options)


def install(modules):
    jaxtyping.jaxtyped = _checking
    jaxtyping.install_import_hook(modules, "typechecker.check")


def hide_own_frames(error):
    """Takes the checker's two frames a call out of the tracebacks of an error and of those that led to it.

    `__tracebackhide__` cannot do it, since beartype writes its wrappers itself.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        entry = error.__traceback__
        while entry is not None and entry.tb_next is not None:
            file = entry.tb_next.tb_frame.f_code.co_filename
            if file == __file__ or file.startswith("<@beartype"):
                entry.tb_next = entry.tb_next.tb_next
            else:
                entry = entry.tb_next
        error = error.__cause__ or error.__context__
