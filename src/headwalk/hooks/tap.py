"""The one attachment to a stack of layers, which every `with` block on that stack shares.

Sharing it is what lets blocks nest in any order: at each layer the tap applies all the edits, and then
shows the edited call to all the observers.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn
from torch._guards import detect_fake_mode

from headwalk.errors import UnsupportedModelError
from headwalk.hooks.attaching import Hooks, shadow, shared
from headwalk.hooks.builder import CallBuilder, LayerEdit
from headwalk.hooks.clients import Client, Editor, ForwardStopped, Observer
from headwalk.hooks.forward import Forward, ForwardInputs
from headwalk.hooks.generation import GENERATION
from headwalk.hooks.history import Histories
from headwalk.hooks.query_key import fixed_qk
from headwalk.hooks.sublayer import Arguments, Sublayer, Wiring
from headwalk.hooks.threads import in_side_run
from headwalk.record import AttentionCall
from headwalk.record.transforms import in_backward, require_no_transform, transforms
from headwalk.record.unpacking import unpacked

_CHECKPOINT = "_gradient_checkpointing_func"


@dataclass(eq=False)
class _Running:
    """The forward call under way in one thread, and the clients that it concerns."""

    forward: Forward
    editors: list[Editor]
    waiting: dict[Observer, set[nn.Module]]
    seen: set[nn.Module] = field(default_factory=set)
    stops_at_end: bool = False
    patches: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def descriptions(self) -> tuple[str, ...]:
        return tuple(text for editor in self.editors for text in editor.describe())

    def edits_of(self, module: nn.Module) -> list[LayerEdit]:
        editors = (editor for editor in self.editors if module in editor.sublayers)
        return [edit for editor in editors for edit in editor.edits(self.forward, editor.sublayers[module])]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.running: _Running | None = None
        self.builders: dict[nn.Module, CallBuilder] = {}


Begin = Callable[[Callable[[], ForwardInputs]], None]
End = Callable[[Any], None]
# Arranges for `begin` to be called before each forward call's first layer, and `end` after it, failed or not.
Bracket = Callable[[nn.Module, Hooks, Begin, End], None]


class Tap:
    """The hooks on one stack of layers, and the clients that they serve.

    `Host.attached` opens it. In each forward call it runs `_begin`, then at each sublayer `_enter`, `_deliver` and
    `_leave`, and last `_end`.
    """

    def __init__(self, stack: nn.Module, bracket: Bracket) -> None:
        self.stack = stack
        self.clients: list[Client] = []
        self._bracket = bracket
        self._histories = Histories()
        self._state = _ThreadState()

    @contextmanager
    def attached(self) -> Iterator["Tap"]:
        with Hooks() as hooks:
            self._bracket(self.stack, hooks, self._begin, self._end)
            hooks.callback(self._histories.clear)
            yield self

    @contextmanager
    def serving(self, client: Client) -> Iterator[None]:
        self.clients.append(client)
        try:
            yield
        finally:
            self.clients.remove(client)
            self._abandon()

    @contextmanager
    def hooked(self, sublayer: Sublayer) -> Iterator[None]:
        with Hooks() as hooks:
            hooks.before(sublayer.block, lambda args, kwargs: self._enter(sublayer, hooks, args, kwargs))
            wiring = Wiring(hooks, lambda: self._state.builders.get(sublayer.module))
            sublayer.install(wiring)
            sublayer.read_residual(wiring)
            hooks.after(sublayer.block, lambda args, output: self._leave(sublayer))
            yield

    def _begin(self, read_inputs: Callable[[], ForwardInputs]) -> None:
        self._abandon()
        clients = [client for client in self.clients if client.is_in_scope]
        for client in self.clients:
            client.missed_other_thread |= client not in clients and not in_side_run()
        if in_backward():
            clients = [client for client in clients if isinstance(client, Editor)]
        # nnsight's scan runs the model on fake tensors, which hold no values.
        if not clients or detect_fake_mode() is not None:
            return
        if any(isinstance(client, Observer) for client in clients):
            require_no_transform("Measuring")
        elif "Vmap" in transforms():
            require_no_transform("An edit")

        def note(message: str) -> None:
            for client in clients:
                client.note(message)

        forward = Forward(read_inputs(), self._histories, GENERATION.value, note)
        for client in clients:
            with client.named_in_errors():
                client.begin(forward)
        waiting = {
            client: {module for module, sublayer in client.sublayers.items() if sublayer.stack is self.stack}
            for client in clients
            if isinstance(client, Observer)
        }
        editors = [client for client in clients if isinstance(client, Editor)]
        running = self._state.running = _Running(forward, editors, waiting)
        for sublayer in (sublayer for editor in running.editors for sublayer in editor.sublayers.values()):
            block = getattr(sublayer.block, "original_component", sublayer.block)
            if sublayer.stack is self.stack and block.training and _CHECKPOINT in vars(block):
                patch = partial(shadow, block, _CHECKPOINT, partial(self._checkpoint, sublayer))
                running.patches.enter_context(shared((id(block), _CHECKPOINT), patch))

    def _abandon(self) -> list[int]:
        running, self._state.running = self._state.running, None
        self._state.builders.clear()
        missed: set[int] = set()
        if running is not None:
            running.patches.close()
            running.forward.undo.close()
            for observer, modules in running.waiting.items():
                layers = sorted(observer.sublayers[module].layer for module in modules)
                observer.abandon(running.forward, layers)
                missed.update(layers)
        return sorted(missed)

    def _end(self, output: Any) -> None:
        running, failed = self._state.running, output is None and sys.exc_info()[0] is not None
        try:
            # A model that is its own block ends here, before the block's own hook.
            for builder in [] if failed else list(self._state.builders.values()):
                builder.leave()
        finally:
            missed = self._abandon()
        if running is None or failed:
            return
        if missed:
            raise UnsupportedModelError(
                f"The model ran, but the attention of layers {missed} did not: it was skipped, or it took a "
                "fused path that headwalk cannot see. Pass layers= to choose the ones that run."
            )
        if running.stops_at_end:
            raise ForwardStopped

    def _checkpoint(
        self, sublayer: Sublayer, checkpoint: Any, layer: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Gradient checkpointing runs `layer` again during backward, when it needs the same edits."""
        running = self._state.running

        def replayable(*args: Any, **kwargs: Any) -> Any:
            if running is None or self._state.running is running:
                return layer(*args, **kwargs)
            if not all(editor in self.clients for editor in running.editors):
                raise UnsupportedModelError(
                    "Gradient checkpointing runs the layers again during backward, and the edits are no "
                    "longer attached. Call backward() inside the hw.intervene block."
                )
            module, edits = sublayer.module, running.edits_of(sublayer.module)
            self._state.builders[module] = sublayer.builder_type(
                running.forward, module, sublayer.layer, edits, None
            )
            try:
                return layer(*args, **kwargs)
            finally:
                self._state.builders.pop(sublayer.module, None)

        return checkpoint(replayable, *args, **kwargs)

    def _enter(self, sublayer: Sublayer, hooks: Hooks, args: tuple, kwargs: dict) -> Arguments | None:
        replayed = self._state.builders.pop(sublayer.module, None) if self._state.running is None else None
        if not sublayer.is_live() or detect_fake_mode() is not None:
            return None
        builder = replayed or self._new_builder(sublayer)
        if builder is None:
            return None
        hooks.move_last()
        builder.forward.saw_masks(kwargs.get("attention_mask"), *args[1:], *kwargs.values())
        self._state.builders[sublayer.module] = builder
        return sublayer.enter_block(builder, args, kwargs)

    def _new_builder(self, sublayer: Sublayer) -> CallBuilder | None:
        running, module = self._state.running, sublayer.module
        if running is None:
            # A GPU's backward pass has a thread of its own.
            editors = (c for c in self.clients if isinstance(c, Editor) and module in c.sublayers)
            if any(in_backward() or editor.is_in_scope for editor in editors):
                raise UnsupportedModelError(
                    f"Layer {sublayer.layer} was called on its own, so its padding and positions are unknown and it "
                    "cannot be edited. Call the model as model(...), or attach to the part that you call, such as "
                    "model.encoder. To checkpoint layers, use gradient_checkpointing_enable()."
                )
            return None
        forward, edits = running.forward, running.edits_of(module)
        observers = [o for o in running.waiting if module in o.sublayers]
        if module in running.seen:
            raise UnsupportedModelError(
                f"Layer {sublayer.layer} ran twice in one forward call. Models that reuse a layer, "
                "such as ALBERT, are not supported."
            )
        if not edits and not observers:
            return None
        running.seen.add(module)
        deliver = (lambda call: self._deliver(running, module, call)) if observers else None
        needs_weights = any(observer.needs_weights for observer in observers)
        keeps_gradients = any(observer.keeps_gradients for observer in observers) and torch.is_grad_enabled()
        return sublayer.builder_type(
            forward, module, sublayer.layer, edits, deliver, needs_weights, keeps_gradients
        )

    def _deliver(self, running: _Running, module: nn.Module, call: AttentionCall) -> None:
        self._state.builders.pop(module, None)
        sublayer = next(o.sublayers[module] for o in running.waiting if module in o.sublayers)
        call = replace(call, read_qk=partial(fixed_qk, sublayer.affine_maps, call))
        stop = False
        for observer, modules in list(running.waiting.items()):
            if module in modules:
                shown = call if observer.takes_packed_rows else unpacked(call)
                with observer.named_in_errors():
                    observer.observe(running.forward, observer.sublayers[module], shown, running.descriptions)
                modules.remove(module)
                if not modules:
                    observer.complete(running.forward)
                    del running.waiting[observer]
                    stop |= observer.stops_after is self.stack
        running.stops_at_end = stop and not running.waiting
        # What follows the last layer may be the first again, as in ALBERT, and only running on shows that.
        if running.stops_at_end and not sublayer.may_loop_back:
            raise ForwardStopped

    def _leave(self, sublayer: Sublayer) -> None:
        if self._state.running is not None:
            self._state.running.forward.undo.close()
        if (builder := self._state.builders.pop(sublayer.module, None)) is not None:
            builder.leave()
