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
from weakref import WeakKeyDictionary, WeakSet

from torch import nn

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
from headwalk.tap.continuing import Histories
from headwalk.tap.decoding import GENERATION, MAX_LOOPS, Generation, History
from headwalk.tap.draft import Draft
from headwalk.tap.entry import Needs
from headwalk.tap.forward import Forward
from headwalk.tap.forward_inputs import ForwardInputs
from headwalk.tap.introspection import is_librarys, named_parts, users_hooks_on
from headwalk.tap.queue import Queue
from headwalk.tap.random_projections import project_ahead, weight_marks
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
        self.histories = Histories(stack)
        self._state = _ThreadState()
        self._exposed: WeakKeyDictionary[Generation, bool] = WeakKeyDictionary()
        # The histories of users' own loops that may have steps waiting.
        self._loops: WeakSet[History] = WeakSet()

    @contextmanager
    def serving(self, client: Client) -> Iterator[None]:
        for cache, history in client.histories.pop(self.stack, {}).items():
            self.histories.by_cache.setdefault(cache, history)
        self.clients.append(client)
        try:
            yield
        finally:
            self.clients.remove(client)
            client.histories[self.stack] = self.histories.by_cache.copy()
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
        if forward.cache.start.opens_inputs:
            self._drain_loops()
        with forward.history.lock:
            for client in clients:
                client.stacks_begun.add(self.stack)
                with client.named_in_errors():
                    client.begin(forward)
            queue = self._new_queue(forward, observers, editors, is_partial)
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

    def _new_queue(
        self, forward: Forward, observers: list[Observer], editors: list[Editor], is_partial: bool
    ) -> Queue:
        """Any steps that wait go first, unless this call is one that may join them."""
        history = forward.history
        if not observers:
            drain_steps(history)
            return Queue(forward, observers)
        edits = tuple(text for editor in editors for text in editor.describe())
        is_exposed = history.tokens is not None and self._is_exposed(forward)
        waits = not is_partial and self._may_wait(forward, observers)
        in_any_process = forward.inputs.in_any_process
        if waits and in_any_process is not None and any(observer.needs_weights for observer in observers):
            # Exposed steps would keep every layer's whole weights. One process alone may have a streamer.
            waits = forward.generation is not None and not in_any_process(is_exposed)
        if history.steps:
            last = history.steps[-1]
            waits &= last.observers == observers and last.edits == edits
            if not waits or last.forward.generation is not forward.generation:
                drain_steps(history)
        if is_exposed:
            forward.projected = {}
        if not waits or forward.edits_vectors:
            weighed = (s for o in observers if o.needs_weights for s in o.sublayers.values())
            modules = dict.fromkeys(s.module for s in weighed if s.stack is self.stack)
            project_ahead(modules, forward.projected)
            # An edited record holds its weights, which is too much where they are computed or fetched for each call.
            waits &= all(map(weight_marks, modules))
        if waits:
            return Step(forward, observers, edits, is_exposed)
        return Queue(forward, observers, edits, is_partial)

    def _may_wait(self, forward: Forward, observers: list[Observer]) -> bool:
        earlier, generation = forward.history.tokens, forward.generation
        if earlier is None or forward.inputs.new != 1 or not forward.may_wait:
            return False
        if forward.cache.start.moved_rows is not None or (
            generation is not None and generation.beams is not None
        ):
            return False
        if not all(observer.streams and observer.stops_after is None for observer in observers):
            return False
        # A prompt that did not ask for its cache may not have kept what a step needs, which the first should show.
        return generation is not None or (earlier.open_ended and self._has_room_for_loop(forward.history))

    def _has_room_for_loop(self, history: History) -> bool:
        """Nothing shows when a loop of the user's own has ended, so only a few may have steps that wait."""
        loops = [other for other in self._loops if other.steps and other is not history]
        if len(loops) >= MAX_LOOPS:
            return False
        self._loops = WeakSet([*loops, history])
        return True

    def _drain_loops(self) -> None:
        """A new prompt has come, so this thread's loops have probably ended, and must not keep their caches alive."""
        for history in self._loops:
            if any(step.thread == threading.get_ident() for step in history.steps[-1:]):
                drain_steps(history)

    def _is_exposed(self, forward: Forward) -> bool:
        """Whether any of the user's code can run between two steps. If none can, they need no copies or checksums."""
        generation, cache = forward.generation, forward.inputs.cache
        if generation is None or generation.calls_back:
            return True
        if generation not in self._exposed:
            parts = (cache, *getattr(cache, "layers", ()), *forward.edits)
            has_hooks = any(map(users_hooks_on, named_parts(self.stack)))
            self._exposed[generation] = has_hooks or not all(map(is_librarys, parts))
        return self._exposed[generation]

    def _stop(self) -> Running | None:
        running, self._state.running = self._state.running, None
        self._state.drafts.clear()
        if running is not None:
            running.patches.close()
            running.forward.undo.close()
            running.forward.until_end.close()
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
        running.forward.cache.leave()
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

    def is_editing(self, sublayer: Sublayer) -> bool:
        draft = self._state.drafts.get(sublayer.module)
        return draft is not None and bool(draft.edits) and draft.z is None and not draft.is_finished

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
