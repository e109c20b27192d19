"""Compiles plain functions of tensors, once the work that they do repays it.

A function marked `@fusable` is the only source of its maths. It runs as it is written, except during a sweep, where
it counts the entries that it is given. Once those, with the ones known to lie ahead, would repay compiling, it goes
to Inductor, the compiler behind `torch.compile`, and its steps become one loop.

`torch.compile` itself would compile again for a size of 1, another stride, another grad mode or another number of
threads, and would follow the user's own settings. So the function is traced here, once, on contiguous tensors whose
varying sizes are symbols, and the result is called directly.
"""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from headwalk.transport.products import are_untracked

F = TypeVar("F", bound=Callable[..., Any])
# The entries that a function must be given to repay compiling it. On two cores the first takes 12 s and each further
# one 4 s, and they save 0.1 to 0.7 ns an entry. The figure for a GPU is an estimate from its memory's speed.
REPAYING_ENTRIES = {"cpu": 3e10, "cuda": 1e12}
# The axes whose sizes vary from tile to tile, and the sizes that loops are planned for. They differ, so that no two
# axes are taken for one.
_VARYING = {"b": 3, "n": 11, "r": 67, "c": 1021, "edge": 4099}
_OPTIONS = {
    "cpp.dynamic_threads": True,
    # No pool of processes, which would outlive the call.
    "compile_threads": 1,
    # A sum over heads is written out, so that it joins the loop round it and stores nothing.
    "unroll_reductions_threshold": 33,
    "realize_reads_threshold": 10_000,
    "realize_acc_reads_threshold": 10_000,
    "realize_opcount_threshold": 10_000,
}
_LONGEST_INDEX = 2**31
# Inductor notes that a GPU's indices fit in 32 bits, which `fusable` ensures, and that it took a CPU's sums for short
# ones, which only orders their terms.
_HARMLESS_BOUNDS = (f"<= {_LONGEST_INDEX - 1}", "<= 4096", "> 4096")
# A tensor argument's dtype, device and shape, with the name of each varying axis in place of its size.
Layout = tuple[torch.dtype, torch.device, tuple[int | str, ...]]


@dataclass
class Fusing:
    """One sweep's terms for compiling, and what came of them."""

    is_forced: bool
    # How many sweeps like this one are known to be coming.
    sweeps_ahead: float
    entries: Counter[Hashable] = field(default_factory=Counter)
    has_fused: bool = False
    failure: Exception | None = None


_CURRENT: ContextVar[Fusing | None] = ContextVar("fusing", default=None)
# Both are by variant: a function, with its arguments' layouts and its other arguments' values.
_ENTRIES: Counter[Hashable] = Counter()
_COMPILED: dict[Hashable, Future] = {}


@contextmanager
def fusing(is_forced: bool, sweeps_ahead: float) -> Iterator[Fusing]:
    """While open, this thread's fusable functions may be compiled."""
    terms = Fusing(is_forced, sweeps_ahead)
    token = _CURRENT.set(terms)
    try:
        yield terms
    finally:
        _CURRENT.reset(token)


def fusable(function: F) -> F:
    """Marks a function of tensors and constants, which it takes by position. The first is its largest tensor.

    Each tensor's annotation names its axes. Those called `b`, `n`, `r`, `c` or `edge` may have any size, and the
    function must not branch on them. Any other size, and each constant, is compiled in.
    """
    # Without a type checker's wrapper, which knows no symbolic sizes.
    source = inspect.unwrap(function)
    axes = [
        getattr(parameter.annotation, "dim_str", "").split()
        for parameter in inspect.signature(source).parameters.values()
    ]

    @wraps(function)
    def call(*arguments: Any) -> Any:
        terms = _CURRENT.get()
        if terms is None:
            return function(*arguments)
        tensors = [each for each in arguments if isinstance(each, Tensor)]
        entries, device = tensors[0].numel(), tensors[0].device.type
        if not (0 < entries < _LONGEST_INDEX and device in REPAYING_ENTRIES and are_untracked(*tensors)):
            return function(*arguments)

        layouts = tuple(map(_layout, arguments, axes))
        variant = source, layouts
        if not (terms.is_forced or _repays(variant, entries, REPAYING_ENTRIES[device], terms)):
            return function(*arguments)
        if variant not in _COMPILED:
            _start(source, layouts)
        if (failure := _COMPILED[variant].exception()) is not None:
            terms.failure = cast(Exception, failure)
            return function(*arguments)
        terms.has_fused = True
        return _COMPILED[variant].result()(*(tensor.contiguous() for tensor in tensors))

    return cast(F, call)


def _repays(variant: Hashable, entries: int, enough: float, terms: Fusing) -> bool:
    """Counts these entries. Once it is true of a variant, it stays so."""
    _ENTRIES[variant] += entries
    terms.entries[variant] += entries
    if _ENTRIES[variant] + terms.entries[variant] * terms.sweeps_ahead < enough:
        return False
    _ENTRIES[variant] = max(_ENTRIES[variant], int(enough))
    return True


def _layout(argument: Any, axes: list[str]) -> Hashable:
    if not isinstance(argument, Tensor):
        return argument
    sizes = (name if name in _VARYING else size for name, size in zip(axes, argument.shape, strict=True))
    return argument.dtype, argument.device, tuple(sizes)


def _start(function: Callable[..., Any], layouts: tuple[Any, ...]) -> None:
    """In a thread of its own, which has none of the caller's modes, such as autocast, and which Ctrl-C leaves alone."""
    result: Future = Future()

    def run() -> None:
        try:
            result.set_result(_compile(function, layouts))
        except Exception as error:
            result.set_exception(error)

    if _COMPILED.setdefault((function, layouts), result) is result:
        threading.Thread(target=run, name="headwalk compiler", daemon=True).start()


def _compile(function: Callable[..., Any], layouts: tuple[Any, ...]) -> Callable[..., Any]:
    """A function of the tensor arguments alone."""
    # These take seconds to import.
    from torch import _inductor
    from torch._dynamo.convert_frame import compile_lock
    from torch._inductor.decomposition import select_decomp_table
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

    mode = FakeTensorMode(shape_env=(symbols := ShapeEnv()))

    def example(layout: Layout) -> Tensor:
        dtype, device, shape = layout
        # Axes of one name have one size here, and so get one symbol.
        kinds = [DimDynamic.DUCK if isinstance(size, str) else DimDynamic.STATIC for size in shape]
        sizes = [_VARYING[size] if isinstance(size, str) else size for size in shape]
        empty = torch.empty(sizes, dtype=dtype, device=device)
        return mode.from_tensor(empty, symbolic_context=StatelessSymbolicContext(kinds))

    def of_tensors(*tensors: Tensor) -> Any:
        given = iter(tensors)
        return function(*(next(given) if isinstance(each, tuple) else each for each in layouts))

    # Outside torch's own session, a compiled function that another thread called meanwhile would refuse to run.
    session = getattr(torch.compiler, "_compile_session_context", nullcontext)
    with compile_lock, session(), torch.no_grad():
        examples: list[Any] = [example(each) for each in layouts if isinstance(each, tuple)]
        graph = make_fx(of_tensors, select_decomp_table(), tracing_mode="symbolic")(*examples)
        compiled = _inductor.compile(graph, examples, _OPTIONS)
    # Nothing checks the sizes later.
    for guard in symbols.guards:
        if not str(guard.expr).endswith(_HARMLESS_BOUNDS):
            raise NotImplementedError(f"{function.__name__} would be right only where {guard.expr}")
    return compiled
