"""A `Tap` is the one attachment to a stack of layers, which all the clients on that stack share.

For each forward call it makes a `Forward`, and the `Queue` that the call's entries will go to. At each layer that
a client cares about it makes a `Draft`, with all the editors' edits. That is why `with` statements nest in any order:
every edit is applied, and then every observer sees the edited call.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from headwalk.errors import HeadwalkError, UnsupportedModelError, warn
from headwalk.record.autograd import (
    in_backward,
    on_fake_tensors,
    require_no_transform,
    require_uncompiled,
    transforms,
)
from headwalk.tap.attaching import shadow, shared
from headwalk.tap.clients import Client, Editor, Observer
from headwalk.tap.decoding import GENERATION, Generation
from headwalk.tap.draft import Draft
from headwalk.tap.entry import Needs
from headwalk.tap.forward import Forward
from headwalk.tap.forward_inputs import ForwardInputs
from headwalk.tap.introspection import is_librarys, named_parts, users_hooks_on
from headwalk.tap.queue import Queue
from headwalk.tap.random_projections import project_ahead
from headwalk.tap.repeats import Running
from headwalk.tap.steps import Step, drain_steps
from headwalk.tap.sublayer import Arguments, Sublayer
from headwalk.tap.threads import in_side_run


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.running: Running | None = None
        self.drafts: dict[nn.Module, Draft] = {}
        # The arguments of the methods under way, outermost first, that are a forward call only if they reach a layer.
        self.methods: list[Callable[[], ForwardInputs]] = []


class Tap:
    """In each forward call the hooks run `begin`, then `enter` and `leave` at each sublayer's block, and last `end`."""

    def __init__(self, stack: nn.Module) -> None:
        self.stack = stack
        self.clients: list[Client] = []
        # By cache, for as long as that lives.
        self.histories = WeakIdKeyDictionary()
        self._state = _ThreadState()
        self._undisturbed: WeakKeyDictionary[Generation, bool] = WeakKeyDictionary()

    @contextmanager
    def serving(self, client: Client) -> Iterator[None]:
        for cache, history in client.histories.pop(self.stack, {}).items():
            self.histories.setdefault(cache, history)
        self.clients.append(client)
        try:
            yield
        finally:
            self.clients.remove(client)
            client.histories[self.stack] = self.histories.copy()
            self._abandon()
            client.catch_up()
            error, client.late_error = client.late_error, None
            if error is not None:
                raise error

    def forward(self) -> Forward | None:
        return None if self._state.running is None else self._state.running.forward

    def run_method(
        self,
        read: Callable[[tuple, dict], ForwardInputs],
        method: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Run a method such as `encode`. If it reaches a layer by no other way in, it is a forward call."""
        if self._state.running is not None:
            return method(*args, **kwargs)
        self._state.methods.append(partial(read, args, kwargs))
        output = None
        try:
            output = method(*args, **kwargs)
            return output
        finally:
            self._state.methods.pop()
            self.end(output)

    def begin(self, read_inputs: Callable[[], ForwardInputs], is_partial: bool = False) -> None:
        require_uncompiled()
        self._abandon()
        clients = self._acting_clients()
        if not clients or on_fake_tensors():
            return
        observers = [client for client in clients if isinstance(client, Observer)]
        editors = [client for client in clients if isinstance(client, Editor)]
        if observers:
            require_no_transform("Measuring")
        elif "Vmap" in transforms():
            require_no_transform("An edit")

        def note(message: str) -> None:
            for client in clients:
                client.note(message)

        def tokenizer() -> Any:
            return next((found for load in loaders if (found := load()) is not None), None)

        # The tokens outlive the call, and must not keep its clients alive.
        loaders = [client.tokenizer for client in clients]
        forward = Forward(self.stack, read_inputs(), self.histories, GENERATION.value, note, tokenizer)
        with forward.history.lock:
            waits = self._is_step_that_waits(forward, observers, editors)
            for client in clients:
                client.stacks_begun.add(self.stack)
                with client.named_in_errors():
                    client.begin(forward)
            queue: Queue
            if waits:
                queue = Step(forward, observers)
            else:
                weighed = (s for o in observers if o.needs_weights for s in o.sublayers.values())
                project_ahead(
                    dict.fromkeys(s.module for s in weighed if s.stack is self.stack), forward.projected
                )
                edits = tuple(text for editor in editors for text in editor.describe()) if observers else ()
                queue = Queue(forward, observers, edits, is_partial)
            running = self._state.running = Running(queue, clients, editors)
        for sublayer in (sublayer for editor in editors for sublayer in editor.sublayers.values()):
            block, name = sublayer.running_block, sublayer.checkpointer
            if sublayer.stack is self.stack and block.training and name in vars(block):
                patch = partial(shadow, block, name, partial(self._checkpoint, sublayer.first_run))
                running.patches.enter_context(shared((id(block), name), patch))

    def _acting_clients(self) -> list[Client]:
        acting = [client for client in self.clients if client.is_in_scope]
        if len(acting) < len(self.clients) and not in_side_run():
            # A thread that has an `intervene` of its own has said which edits it wants.
            has_own_edits = any(isinstance(client, Editor) and client.scope is not None for client in acting)
            for client in self.clients:
                if client not in acting and not (has_own_edits and isinstance(client, Editor)):
                    client.missed_other_thread = True
        if in_backward():
            return [client for client in acting if isinstance(client, Editor)]
        return acting

    def _is_step_that_waits(self, forward: Forward, observers: list[Observer], editors: list[Editor]) -> bool:
        """Unless it can join any steps that wait already, those go first."""
        inputs, history, generation = forward.inputs, forward.history, forward.generation
        given = inputs.content if inputs.ids is None else inputs.ids
        is_step = history.tokens is not None and given is not None and given.shape[1] == 1
        can_wait = not editors and not torch.is_grad_enabled() and all(o.streams for o in observers)
        waits = is_step and can_wait and self._steps_are_undisturbed(generation, inputs.cache)
        if history.steps:
            last = history.steps[-1]
            if not (waits and last.observers == observers and last.forward.generation is generation):
                drain_steps(history)
        return waits

    def _steps_are_undisturbed(self, generation: Generation | None, cache: Any) -> bool:
        """Whether none of the user's code can change the cache between steps, as their own loop or hook could."""
        if generation is None:
            return False
        if generation not in self._undisturbed:
            hooks = [(part, number) for part in named_parts(self.stack) for number in users_hooks_on(part)]
            sees_cache = any(
                number in part._forward_pre_hooks_with_kwargs or number in part._forward_hooks_with_kwargs
                for part, number in hooks
            )
            holds_cache = generation.was_given_cache and (bool(hooks) or generation.calls_back)
            is_plain = all(is_librarys(part) for part in (cache, *getattr(cache, "layers", ())))
            self._undisturbed[generation] = is_plain and not (sees_cache or holds_cache)
        return self._undisturbed[generation]

    def _stop(self) -> Running | None:
        running, self._state.running = self._state.running, None
        self._state.drafts.clear()
        if running is not None:
            running.patches.close()
            running.forward.undo.close()
        return running

    def _abandon(self) -> None:
        """End a call that failed or was stopped. An observer whose layers had all run still counts it."""
        if (running := self._stop()) is None:
            return
        try:
            running.queue.end()
        except HeadwalkError as error:
            # torch drops an error that a hook raises while another is on its way out.
            for client in running.clients:
                if client.owner is None:
                    client.late_error = error
                else:
                    warn(str(error))

    def end(self, output: Any) -> None:
        running = self._state.running
        if running is None or (output is None and sys.exc_info()[0] is not None):
            return self._abandon()
        try:
            # A model that is its own block ends here, before the block's own hook.
            for draft in list(self._state.drafts.values()):
                draft.leave()
        except BaseException:
            self._abandon()
            raise
        self._stop()
        running.end()

    def _checkpoint(
        self, sublayer: Sublayer, checkpoint: Any, layer: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Gradient checkpointing runs `layer` again during backward, when it needs the same edits."""
        running = self._state.running

        def replayable(*args: Any, **kwargs: Any) -> Any:
            nonlocal sublayer
            if running is None or self._state.running is running:
                result = layer(*args, **kwargs)
                sublayer = sublayer if running is None else running.latest_of(sublayer)
                return result
            if not all(editor in self.clients for editor in running.editors):
                raise UnsupportedModelError(
                    "Gradient checkpointing runs the layers again during backward, and the edits are no "
                    "longer attached. Call backward() inside the hw.intervene block."
                )
            # Even with no edit, a draft shows that the layer has not been called on its own.
            self._state.drafts[sublayer.module] = running.new_draft(sublayer, Needs())
            try:
                return layer(*args, **kwargs)
            finally:
                self._state.drafts.pop(sublayer.module, None)

        return checkpoint(replayable, *args, **kwargs)

    def enter(self, sublayer: Sublayer, args: tuple, kwargs: dict) -> Arguments | None:
        state = self._state
        # Gradient checkpointing leaves one for a layer that it replays.
        draft = state.drafts.pop(sublayer.module, None) if state.running is None else None
        if not sublayer.is_live() or on_fake_tensors():
            return None
        if draft is None:
            if state.running is None and state.methods:
                self.begin(state.methods[-1], is_partial=True)
            if state.running is None:
                self._called_on_its_own(sublayer)
                return None
            draft = state.running.start(sublayer)
        for hooks in sublayer.hooks:
            hooks.move_last()
        if draft is None:
            return None
        draft.forward.saw_masks(kwargs.get(sublayer.mask_argument), *args[1:], *kwargs.values())
        state.drafts[sublayer.module] = draft
        return sublayer.enter_block(draft, args, kwargs)

    def _called_on_its_own(self, sublayer: Sublayer) -> None:
        for client in self.clients:
            if sublayer.module not in client.sublayers:
                continue
            # A GPU's backward pass has a thread of its own.
            if isinstance(client, Editor) and (in_backward() or client.is_in_scope):
                raise UnsupportedModelError(
                    f"Layer {sublayer.layer} was called on its own, so its padding and positions are unknown and it "
                    "cannot be edited. Call the model as model(...), or attach to the part that you call, such as "
                    "model.encoder. To checkpoint layers, use gradient_checkpointing_enable()."
                )
            if client.is_in_scope and not in_backward():
                client.strays.add(sublayer.name)

    def draft_of(self, sublayer: Sublayer, point: str | None = None) -> Draft | None:
        """`point` is one that each run of a layer passes once."""
        if point is not None and (running := self._state.running) is not None:
            passed = running.passed.get(sublayer.module)
            if passed is not None and point not in passed:
                passed.add(point)
            elif sublayer.is_live():
                self._begin_inside_block(running, sublayer, point)
        draft = self._state.drafts.get(sublayer.module)
        return None if draft is None or draft.is_finished else draft

    def _begin_inside_block(self, running: Running, sublayer: Sublayer, point: str) -> None:
        """The layer has come round to this point again, or its block's `forward` was called directly."""
        if (earlier := self._state.drafts.pop(sublayer.module, None)) is not None:
            earlier.leave()
        draft = running.start(sublayer)
        running.passed[sublayer.module] = {"entry", point}
        if draft is None:
            return
        self._state.drafts[sublayer.module] = draft
        draft.entered_block = False
        if draft.edits_at("residual") and draft.key is sublayer.module:
            raise UnsupportedModelError(
                f"The model calls the forward of layer {sublayer.layer}'s block directly, so its residual "
                "stream cannot be edited. Use site='attention_input'."
            )
        if earlier is not None and point != "entry":
            draft.follow_on_from(earlier)

    def leave(self, sublayer: Sublayer) -> None:
        if self._state.running is not None:
            self._state.running.forward.undo.close()
        if (draft := self._state.drafts.pop(sublayer.module, None)) is not None:
            draft.leave()
