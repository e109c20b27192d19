"""The one attachment to a stack of layers, which every `with` block on that stack shares.

Sharing it is what lets blocks nest in any order: at each layer the tap applies all the edits, and then
shows the edited call to all the observers.
"""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from headwalk.errors import HeadwalkError, UnsupportedModelError, warn
from headwalk.record.transforms import (
    in_backward,
    on_fake_tensors,
    require_no_transform,
    require_uncompiled,
    transforms,
)
from headwalk.tap.attaching import Hooks, shadow, shared
from headwalk.tap.builder import CallBuilder, Held, LayerEdit
from headwalk.tap.cache_history import Histories
from headwalk.tap.clients import Client, Editor, ForwardStopped, Observer
from headwalk.tap.decoding import DecodingBlock
from headwalk.tap.delivery import Delivery
from headwalk.tap.forward import Forward
from headwalk.tap.forward_inputs import ForwardInputs
from headwalk.tap.generate_call import GENERATION
from headwalk.tap.introspection import is_librarys, named_parts, users_hooks_on
from headwalk.tap.random_projections import sketch_ahead
from headwalk.tap.repeats import RunCounter
from headwalk.tap.sublayer import Arguments, Sublayer, Wiring
from headwalk.tap.threads import in_side_run

_CHECKPOINT = "_gradient_checkpointing_func"
# The attributes by which a client asks for more hooks.
NEEDS = ("needs_weights", "needs_residual")


@dataclass(eq=False)
class _Running:
    """The forward call under way in one thread, and the clients that it concerns."""

    forward: Forward
    clients: list[Client]
    editors: list[Editor]
    delivery: Delivery
    # Set for a decoding step that is only kept, to be measured with its block.
    block: DecodingBlock | None
    runs: RunCounter
    patches: ExitStack = field(default_factory=ExitStack)

    def edits_of(self, key: Hashable) -> list[LayerEdit]:
        if not self.editors:
            return []
        editors = (editor for editor in self.editors if key in editor.sublayers)
        return [edit for editor in editors for edit in editor.edits(self.forward, editor.sublayers[key])]


def _steps_are_undisturbed(forward: Forward, stack: nn.Module) -> bool:
    """Whether none of the user's code can change the cache between steps, as a loop or a hook of their own could."""
    generation, cache = forward.generation, forward.inputs.cache
    if generation is None:
        return False
    if (key := ("undisturbed", stack)) not in generation.memory:
        hooks = [(module, number) for module in named_parts(stack) for number in users_hooks_on(module)]
        sees_cache = any(
            number in module._forward_pre_hooks_with_kwargs or number in module._forward_hooks_with_kwargs
            for module, number in hooks
        )
        holds_cache = generation.was_given_cache and (bool(hooks) or generation.calls_back)
        is_plain = all(is_librarys(part) for part in (cache, *getattr(cache, "layers", ())))
        generation.memory[key] = is_plain and not (sees_cache or holds_cache)
    return generation.memory[key]


def _first_known(sources: list[Callable[[], Any]]) -> Any:
    return next((found for source in sources if (found := source()) is not None), None)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.running: _Running | None = None
        self.builders: dict[nn.Module, CallBuilder] = {}
        # The arguments of the methods under way, outermost first, that are a forward call only if they reach a layer.
        self.entries: list[Callable[[], ForwardInputs]] = []


# Arranges for the tap's `begin` to be called before each forward call's first layer, and `end` after it, failed or not.
Bracket = Callable[[nn.Module, Hooks, "Tap"], None]


class Tap:
    """The hooks on one stack of layers, and the clients that they serve.

    `Host.attached` opens it. In each forward call it runs `begin`, then at each sublayer `_enter` and
    `_leave`, and last `end`, which reads the checks' flags.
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
            self._bracket(self.stack, hooks, self)
            hooks.callback(self._histories.clear)
            yield self

    @contextmanager
    def serving(self, client: Client) -> Iterator[None]:
        self._histories.take(client.histories.pop(self.stack, Histories()))
        self.clients.append(client)
        try:
            yield
        except BaseException:
            # The error on its way out says more than one about the work that it cut short.
            with suppress(HeadwalkError):
                self._dismiss(client)
            raise
        self._dismiss(client)

    def _dismiss(self, client: Client) -> None:
        self.clients.remove(client)
        client.histories[self.stack].take(self._histories)
        self._abandon()
        client.catch_up()
        error, client.late_error = client.late_error, None
        if error is not None:
            raise error

    @contextmanager
    def hooked(self, sublayer: Sublayer) -> Iterator[Callable[[str], AbstractContextManager[None]]]:
        """Gives a way to add the further hooks that one of `NEEDS` takes."""
        live: list[Hooks] = []
        further = dict(zip(NEEDS, (sublayer.read_projections, sublayer.read_residual), strict=True))

        @contextmanager
        def wired(install: Callable[[Wiring], None]) -> Iterator[None]:
            with Hooks() as hooks:
                live.append(hooks)
                hooks.callback(live.remove, hooks)
                install(
                    Wiring(
                        hooks,
                        partial(self._builder_of, sublayer.module),
                        self._forward,
                        partial(self._reach, sublayer),
                    )
                )
                yield

        def install(wiring: Wiring) -> None:
            wiring.hooks.before(sublayer.block, partial(self._enter, sublayer, live))
            sublayer.install(wiring)
            wiring.hooks.after(sublayer.block, lambda args, output: self._leave(sublayer))

        with wired(install):
            yield lambda need: wired(further[need])

    def _forward(self) -> Forward | None:
        return None if self._state.running is None else self._state.running.forward

    def _builder_of(self, module: nn.Module) -> CallBuilder | None:
        builder = self._state.builders.get(module)
        return None if builder is None or builder.is_finished else builder

    @property
    def is_running(self) -> bool:
        return self._state.running is not None

    def entered(self, read_inputs: Callable[[], ForwardInputs], method: Callable[[], Any]) -> Any:
        """Run a method such as `encode`. If it reaches a layer by no other way in, it is a forward call."""
        if self.is_running:
            return method()
        entries, output = self._state.entries, None
        entries.append(read_inputs)
        try:
            return (output := method())
        finally:
            entries.pop()
            self.end(output)

    def begin(self, read_inputs: Callable[[], ForwardInputs], is_partial: bool = False) -> None:
        require_uncompiled()
        self._abandon()
        clients = [client for client in self.clients if client.is_in_scope]
        if len(clients) < len(self.clients) and not in_side_run():
            self._mark_missed(clients)
        if in_backward():
            clients = [client for client in clients if isinstance(client, Editor)]
        if not clients or on_fake_tensors():
            return
        if any(isinstance(client, Observer) for client in clients):
            require_no_transform("Measuring")
        elif "Vmap" in transforms():
            require_no_transform("An edit")

        def note(message: str) -> None:
            for client in clients:
                client.note(message)

        tokenizer = partial(_first_known, [client.tokenizer for client in clients])
        forward = Forward(read_inputs(), self._histories, GENERATION.value, note, tokenizer)
        observers = [client for client in clients if isinstance(client, Observer)]
        editors = [client for client in clients if isinstance(client, Editor)]
        with forward.history.lock:
            block = self._block_for(forward, observers, editors)
            for client in clients:
                client.stacks_begun.add(self.stack)
                with client.named_in_errors():
                    client.begin(forward)
        if block is None:
            weighed = (s for o in observers if o.needs_weights for s in o.sublayers.values())
            sketch_ahead(dict.fromkeys(s.module for s in weighed if s.stack is self.stack), forward.sketches)
        edits = tuple(text for editor in editors for text in editor.describe()) if observers else ()
        delivery = Delivery(forward, observers, self.stack, edits, is_partial)
        running = self._state.running = _Running(
            forward, clients, editors, delivery, block, RunCounter(forward, clients)
        )
        for sublayer in (sublayer for editor in running.editors for sublayer in editor.sublayers.values()):
            inner = getattr(sublayer.block, "original_component", sublayer.block)
            if sublayer.stack is self.stack and inner.training and _CHECKPOINT in vars(inner):
                patch = partial(shadow, inner, _CHECKPOINT, partial(self._checkpoint, sublayer.first_run))
                running.patches.enter_context(shared((id(inner), _CHECKPOINT), patch))

    def _mark_missed(self, acting: list[Client]) -> None:
        """A thread that has an `intervene` block of its own has said which edits it wants."""
        has_own_edits = any(isinstance(client, Editor) and client.scope is not None for client in acting)
        for client in self.clients:
            if client not in acting and not (has_own_edits and isinstance(client, Editor)):
                client.missed_other_thread = True

    def _block_for(
        self, forward: Forward, observers: list[Observer], editors: list[Editor]
    ) -> DecodingBlock | None:
        """The block that a decoding step joins, if it can wait. Otherwise its cache's earlier steps go first."""
        inputs, block = forward.inputs, forward.history.decoding_block
        given = inputs.content if inputs.ids is None else inputs.ids
        is_step = forward.history.tokens is not None and given is not None and given.shape[1] == 1
        can_wait = all(observer.streams for observer in observers) and not (
            editors or torch.is_grad_enabled()
        )
        waits = is_step and can_wait and _steps_are_undisturbed(forward, self.stack)
        if (
            waits
            and block is not None
            and (block.observers, block.generation) == (observers, forward.generation)
        ):
            return block
        if block is not None:
            block.finish()
        return DecodingBlock(observers, self.stack, forward) if waits else None

    def _stop(self) -> _Running | None:
        running, self._state.running = self._state.running, None
        self._state.builders.clear()
        if running is not None:
            running.patches.close()
            running.forward.undo.close()
        return running

    def _abandon(self) -> None:
        """End a call that failed or was stopped. An observer whose layers had all run still counts it."""
        if (running := self._stop()) is None:
            return
        try:
            if running.block is not None and not running.block.lacks(running.delivery):
                return running.block.add(running.forward)
            running.delivery.finish()
        except HeadwalkError as error:
            # torch drops an error that a hook raises while another is on its way out.
            for client in running.clients:
                if client.owner is None:
                    client.late_error = error
                else:
                    warn(str(error))
        running.delivery.abandon()

    def end(self, output: Any) -> None:
        if (running := self._state.running) is None or (output is None and sys.exc_info()[0] is not None):
            return self._abandon()
        try:
            # A model that is its own block ends here, before the block's own hook.
            for builder in list(self._state.builders.values()):
                builder.leave()
        except BaseException:
            self._abandon()
            raise
        self._stop()
        if (block := running.block) is not None and not block.lacks(running.delivery):
            return block.add(running.forward)
        running.delivery.finish()
        running.runs.require_all_ran(running.delivery.abandon(), self.stack)
        if running.delivery.stops_at_end:
            raise ForwardStopped

    def _checkpoint(
        self, sublayer: Sublayer, checkpoint: Any, layer: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Gradient checkpointing runs `layer` again during backward, when it needs the same edits."""
        running = self._state.running

        def replayable(*args: Any, **kwargs: Any) -> Any:
            nonlocal sublayer
            if running is None or self._state.running is running:
                result = layer(*args, **kwargs)
                sublayer = sublayer if running is None else running.runs.latest_of(sublayer)
                return result
            if not all(editor in self.clients for editor in running.editors):
                raise UnsupportedModelError(
                    "Gradient checkpointing runs the layers again during backward, and the edits are no "
                    "longer attached. Call backward() inside the hw.intervene block."
                )
            module, edits = sublayer.module, running.edits_of(sublayer.key)
            self._state.builders[module] = sublayer.builder_type(
                running.forward, module, sublayer.layer, edits, None, is_optional=sublayer.is_optional
            )
            try:
                return layer(*args, **kwargs)
            finally:
                self._state.builders.pop(sublayer.module, None)

        return checkpoint(replayable, *args, **kwargs)

    def _enter(self, sublayer: Sublayer, live: list[Hooks], args: tuple, kwargs: dict) -> Arguments | None:
        replayed = self._state.builders.pop(sublayer.module, None) if self._state.running is None else None
        if not sublayer.is_live() or on_fake_tensors():
            return None
        if replayed is None and not self.is_running and self._state.entries:
            self.begin(self._state.entries[-1], is_partial=True)
        builder = replayed or self._new_builder(sublayer)
        for hooks in live if self.is_running or builder is not None else ():
            hooks.move_last()
        if builder is None:
            return None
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
            for client in self.clients if not in_backward() else ():
                client.strays |= (
                    {sublayer.name} if client.is_in_scope and module in client.sublayers else set()
                )
            return None
        sublayer = running.runs.start(sublayer)
        key = sublayer.key
        edits = running.edits_of(key)
        if not edits and not running.delivery.observers_of(key):
            return None
        builder = running.delivery.builder(sublayer.builder_type, sublayer, edits)
        builder.is_optional = all(key in c.optional_keys for c in running.clients if key in c.sublayers)
        if running.block is not None:
            builder.held, builder.deliver = Held(), running.block.hold
        return builder

    def _reach(self, sublayer: Sublayer, point: str) -> CallBuilder | None:
        running, builders = self._state.running, self._state.builders
        if running is not None and running.runs.comes_round_to(sublayer, point) and sublayer.is_live():
            if (earlier := builders.pop(sublayer.module, None)) is not None:
                earlier.leave()
            if (builder := self._new_builder(sublayer)) is not None:
                builders[sublayer.module], builder.entered_block = builder, False
                if builder.edits_at("residual") and builder.key is sublayer.module:
                    raise UnsupportedModelError(
                        f"The model calls the forward of layer {sublayer.layer}'s block directly, so its residual "
                        "stream cannot be edited. Use site='attention_input'."
                    )
                if earlier is not None and point != "entry":
                    builder.follow_on_from(earlier)
            running.runs.comes_round_to(sublayer, "entry")
            running.runs.comes_round_to(sublayer, point)
        return self._builder_of(sublayer.module)

    def _leave(self, sublayer: Sublayer) -> None:
        if self._state.running is not None:
            self._state.running.forward.undo.close()
        if (builder := self._state.builders.pop(sublayer.module, None)) is not None:
            builder.leave()
