"""Puts a function in the place of a module's whole call, hooks included, for one thread."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from headwalk.signals import Guarded
from headwalk.tap.attaching import shadow, shared
from headwalk.tap.threads import PerThread

# It is called as `stand_in(call, *args, **kwargs)`, where `call` runs the module itself.
StandIn = Callable[..., Any]
_STAND_INS = PerThread[Mapping[nn.Module, StandIn]]({})


def _dispatch(module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    stand_in = _STAND_INS.value.get(module)
    return call(*args, **kwargs) if stand_in is None else stand_in(call, *args, **kwargs)


def standing_in(stand_ins: Mapping[nn.Module, StandIn]) -> Guarded:
    @contextmanager
    def in_place() -> Iterator[None]:
        with ExitStack() as stack:
            for module in stand_ins:
                reroute = partial(shadow, module, "_call_impl", partial(_dispatch, module))
                stack.enter_context(shared((id(module), "stand-in"), reroute))
            stack.enter_context(_STAND_INS.set_to({**_STAND_INS.value, **stand_ins}))
            yield

    return Guarded(in_place)
