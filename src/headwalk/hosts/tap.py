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
from headwalk.hosts.clients import Client, Editor, ForwardStopped, Observer
from headwalk.hosts.forward import Forward, ForwardInputs, Histories
from headwalk.hosts.generation import running_generation
from headwalk.hosts.hooks import Hooks, current_scope, shadow, shared
from headwalk.hosts.query_key import fixed_qk
from headwalk.hosts.site import Site
from headwalk.hosts.visit import Visit
from headwalk.record import AttentionCall
from headwalk.record.edit_step import EditStep
from headwalk.record.transforms import require_no_transform, transforms
from headwalk.record.unpacking import unpacked

_CHECKPOINT = "_gradient_checkpointing_func"


@dataclass(eq=False)
class _Running:
    forward: Forward
    editors: list[Editor]
    waiting: dict[Observer, set[nn.Module]]
    seen: set[nn.Module] = field(default_factory=set)
    stops_at_end: bool = False
    patches: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def edits(self) -> tuple[str, ...]:
        return tuple(text for editor in self.editors for text in editor.describe())

    def steps(self, module: nn.Module) -> list[EditStep]:
        editors = (editor for editor in self.editors if module in editor.sites)
        return [step for editor in editors for step in editor.steps(self.forward, editor.sites[module])]


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.running: _Running | None = None
        self.visits: dict[nn.Module, Visit] = {}


Begin = Callable[[Callable[[], ForwardInputs]], None]
End = Callable[[Any], None]
# Arranges for `begin` to be called before each forward call's first layer, and `end` after it, failed or not.
Bracket = Callable[[nn.Module, Hooks, Begin, End], None]


class Tap:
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
    def hooked(self, site: Site) -> Iterator[None]:
        with Hooks() as hooks:
            hooks.before(site.block, lambda args, kwargs: self._enter(site, hooks, args, kwargs))
            site.install(self, hooks)
            site.read_residual(self, hooks)
            hooks.after(site.block, lambda args, output: self._leave(site))
            yield

    def visit(self, site: Site) -> Visit | None:
        return self._state.visits.get(site.module)

    def _begin(self, read_inputs: Callable[[], ForwardInputs]) -> None:
        self._abandon()
        clients = [client for client in self.clients if client.scope == current_scope()]
        for client in self.clients:
            # A side run of headwalk's own has a scope that is no thread.
            client.missed_other_thread |= client not in clients and isinstance(current_scope(), int)
        if _in_backward():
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

        forward = Forward(read_inputs(), self._histories, running_generation(), note)
        for client in clients:
            client.begin(forward)
        waiting = {
            client: {module for module, site in client.sites.items() if site.stack is self.stack}
            for client in clients
            if isinstance(client, Observer)
        }
        running = self._state.running = _Running(
            forward, [c for c in clients if isinstance(c, Editor)], waiting
        )
        for site in (site for editor in running.editors for site in editor.sites.values()):
            block = getattr(site.block, "original_component", site.block)
            if site.stack is self.stack and block.training and _CHECKPOINT in vars(block):
                patch = partial(shadow, block, _CHECKPOINT, partial(self._checkpoint, site))
                running.patches.enter_context(shared((id(block), _CHECKPOINT), patch))

    def _abandon(self) -> list[int]:
        running, self._state.running = self._state.running, None
        self._state.visits.clear()
        missed: set[int] = set()
        if running is not None:
            running.patches.close()
            running.forward.undo.close()
            for observer, modules in running.waiting.items():
                layers = sorted(observer.sites[module].layer for module in modules)
                observer.abandon(running.forward, layers)
                missed.update(layers)
        return sorted(missed)

    def _end(self, output: Any) -> None:
        running, failed = self._state.running, output is None and sys.exc_info()[0] is not None
        try:
            # A model that is its own block ends here, before the block's own hook.
            for visit in [] if failed else list(self._state.visits.values()):
                visit.leave()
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

    def _checkpoint(self, site: Site, checkpoint: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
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
            steps = running.steps(site.module)
            self._state.visits[site.module] = Visit(running.forward, site.module, site.layer, steps, None)
            try:
                return layer(*args, **kwargs)
            finally:
                self._state.visits.pop(site.module, None)

        return checkpoint(replayable, *args, **kwargs)

    def _enter(self, site: Site, hooks: Hooks, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        replayed = self._state.visits.pop(site.module, None) if self._state.running is None else None
        if not site.is_live() or detect_fake_mode() is not None:
            return None
        visit = replayed or self._plan_visit(site)
        if visit is None:
            return None
        hooks.move_last()
        visit.forward.saw_masks(kwargs.get("attention_mask"), *args[1:], *kwargs.values())
        self._state.visits[site.module] = visit
        return site.enter_block(visit, args, kwargs)

    def _plan_visit(self, site: Site) -> Visit | None:
        running, module = self._state.running, site.module
        if running is None:
            # A GPU's backward pass has a thread of its own.
            mine = (
                c
                for c in self.clients
                if module in c.sites and (_in_backward() or c.scope == current_scope())
            )
            if any(isinstance(client, Editor) for client in mine):
                raise UnsupportedModelError(
                    f"Layer {site.layer} was called on its own, so its padding and positions are unknown and it "
                    "cannot be edited. Call the model as model(...), or attach to the part that you call, such as "
                    "model.encoder. To checkpoint layers, use gradient_checkpointing_enable()."
                )
            return None
        forward, steps = running.forward, running.steps(module)
        observers = [
            observer for observer in self.clients if observer in running.waiting and module in observer.sites
        ]
        if module in running.seen:
            raise UnsupportedModelError(
                f"Layer {site.layer} ran twice in one forward call. Models that reuse a layer, "
                "such as ALBERT, are not supported."
            )
        if not steps and not observers:
            return None
        running.seen.add(module)
        deliver = (lambda call: self._deliver(running, module, call)) if observers else None
        needs_weights = any(isinstance(o, Observer) and o.needs_weights for o in observers)
        keeps_gradients = any(isinstance(o, Observer) and o.keeps_gradients for o in observers)
        return Visit(forward, module, site.layer, steps, deliver, needs_weights, keeps_gradients)

    def _deliver(self, running: _Running, module: nn.Module, call: AttentionCall) -> None:
        self._state.visits.pop(module, None)
        site = next(o.sites[module] for o in running.waiting if module in o.sites)
        call = replace(call, read_qk=partial(fixed_qk, site.affine_maps, call))
        stop = False
        for observer, modules in list(running.waiting.items()):
            if module in modules:
                shown = call if observer.takes_packed_rows else unpacked(call)
                observer.observe(running.forward, observer.sites[module], shown, running.edits)
                modules.remove(module)
                if not modules:
                    observer.complete(running.forward)
                    del running.waiting[observer]
                    stop |= observer.stops_after is self.stack
        running.stops_at_end = stop and not running.waiting
        # What follows the last layer may be the first again, as in ALBERT, and only running on shows that.
        if running.stops_at_end and not site.may_loop_back:
            raise ForwardStopped

    def _leave(self, site: Site) -> None:
        if self._state.running is not None:
            self._state.running.forward.undo.close()
        if (visit := self._state.visits.pop(site.module, None)) is not None:
            visit.leave()
