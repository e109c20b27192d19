"""`intervene`: edits for the length of a `with` block."""

from collections.abc import Iterable
from typing import Any

from headwalk.errors import InputError, UnsupportedModelError, warn
from headwalk.hosts import Host, find_host
from headwalk.hosts.clients import Editor
from headwalk.hosts.forward import Forward
from headwalk.hosts.site import Site
from headwalk.interventions.base import Edit, Plan
from headwalk.record.edit_step import EditStep
from headwalk.runs.block import Block
from headwalk.signals import shielded


class _Applier(Editor):
    def __init__(self, plans: list[Plan]) -> None:
        super().__init__([site for plan in plans for site in plan.sites])
        self.plans = plans
        self.ran: set[Plan] = set()
        self.saw_forward = False

    def begin(self, forward: Forward) -> None:
        method = None if forward.generation is None else forward.generation.uncountable
        if method not in (None, "beam search"):
            raise UnsupportedModelError(
                f"Under {method} a forward call is not the prompt or its next token, so positions cannot be "
                "followed. Decode greedily, by sampling or with beams."
            )
        self.saw_forward = True
        if forward.inputs.warning:
            warn(forward.inputs.warning)

    def steps(self, forward: Forward, site: Site) -> list[EditStep]:
        plans = [plan for plan in self.plans if any(mine.module is site.module for mine in plan.sites)]
        self.ran.update(plans)
        return [plan.edit._step(plan, forward, site.layer) for plan in plans]

    def describe(self) -> tuple[str, ...]:
        return tuple(plan.description or repr(plan.edit) for plan in self.plans)


class Intervention(Block):
    """What `intervene` returns. It may be entered again."""

    def __init__(self, host: Host, edits: list[Edit], quiet: bool = False) -> None:
        """An experiment is `quiet`: it warns once for all its runs, and one of its batches may lack an edge."""
        self._quiet = quiet
        if not quiet:
            warn_of_convention(host, edits)
        self._applier = _Applier([edit._plan(host) for edit in edits])
        super().__init__(host, self._applier)

    @shielded
    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if error[0] is not None or self._quiet:
            return
        if not self._applier.saw_forward and self._applier.missed_other_thread:
            raise InputError(
                f"{self._applier.plans[0].edit} selected nothing: the model ran only in another thread, unedited. "
                "A block acts in the thread that opened it, so open hw.intervene in that thread."
            )
        if not self._applier.saw_forward:
            warn(
                "The model never ran inside hw.intervene, so nothing was edited. Call it in the same thread."
            )
        for plan in self._applier.plans:
            if plan in self._applier.ran and not plan.selected_something:
                raise InputError(
                    f"{plan.edit} selected nothing in any call of the block: its tokens are padding, out of "
                    "range, cached before the block or hidden by the mask, or its rows have no other key to "
                    "renormalise over."
                )


def warn_of_convention(host: Host, edits: Iterable[Edit]) -> None:
    sensitive = [edit for edit in edits if edit._changed_by()]
    convention = host.convention() if sensitive else "raw"
    for edit in sensitive:
        if changes := [change for change in edit._changed_by() if change in convention]:
            warn(
                f"This model has its {' and '.join(changes)}, so {type(edit).__name__} does not do what it would "
                "on the original weights. Process the weights with fold_value_biases=False and fold_ln=False "
                "to match them."
            )


def intervene(model: Any, *edits: Edit | Iterable[Any]) -> Intervention:
    """Apply edits to every forward call made inside the `with` block, in this thread.

    Edits act site by site (residual, x, scores, pattern, values, z), and within a site in the order given,
    outer blocks first. They keep gradients and never change the model's weights.
    """
    flat: list[Any] = [
        edit for item in edits for edit in (item if isinstance(item, list | tuple) else [item])
    ]
    if not flat:
        raise InputError("intervene needs at least one edit, such as hw.AblateSink().")
    for edit in flat:
        if not isinstance(edit, Edit):
            raise InputError(f"intervene takes edits such as hw.AblateSink(), not {edit!r}.")
    return Intervention(find_host(model), flat)
