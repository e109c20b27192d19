"""`KeepOnly`: the model as a circuit, in which only some paths carry what their senders compute."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from headwalk._typing import checked
from headwalk.captures.stream import Flow, stream_of
from headwalk.edits.applier import plan_for
from headwalk.edits.arguments import Labelled
from headwalk.edits.base import Edit
from headwalk.edits.patching import labelled_source, require_captured_from
from headwalk.edits.plan import Plan
from headwalk.edits.rewiring import Paths, Rewiring
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.tap import Sublayer


def _labelled_paths(given: Any) -> Labelled:
    if isinstance(given, pd.DataFrame):
        if not {"sender", "receiver"} <= set(given.columns):
            raise InputError(
                f"A table of paths has the columns sender and receiver, not {list(given.columns)}."
            )
        given = zip(given["sender"], given["receiver"], strict=True)
    if isinstance(given, str | Mapping | pd.Series) or not isinstance(given, Iterable):
        raise InputError(
            f"KeepOnly takes rows of a result's paths, or a list of (sender, receiver), not a {type(given).__name__}."
        )
    paths = [path.split(" -> ") if isinstance(path, str) and " -> " in path else path for path in given]
    for path in paths:
        if not (
            isinstance(path, tuple | list) and len(path) == 2 and all(isinstance(end, str) for end in path)
        ):
            raise InputError(
                f"A path is a sender's name and a receiver's, such as ('7.3', '9.9 q'), not {path!r}."
            )
    pairs = tuple(sorted(set(map(tuple, paths))))
    return Labelled.of(f"{len(pairs)} paths", repr(pairs).encode(), pairs, pairs)


def _labelled_capture(given: Any) -> Labelled:
    call = given._only_call(" as the source") if hasattr(given, "_only_call") else given
    layers = labelled_source(call, "KeepOnly")
    final = call._whole.final if hasattr(call, "_whole") else None
    return Labelled(layers.label, (layers.value, final), tuple(map(id, layers.value.values())))


@checked
@dataclass(frozen=True, repr=False)
class KeepOnly(Rewiring):
    """Keep these paths. Every other one carries its sender's output from the source's run.

    Keeping all paths gives the model as it is, and keeping none gives the source's logits.

    Args:
        paths: Rows of the table `patch_paths(...).paths`, or pairs such as `("7.3", "9.9 q")`.
        source: A `capture` of all layers in one call, whose inputs have the same real lengths, row by row. `None` is
            each input's twin among the `sources` of `hw.evaluate`.
    """

    paths: Any
    source: Any = None
    layers: None = field(default=None, init=False)
    heads: None = field(default=None, init=False)
    queries: None = field(default=None, init=False)
    keep: Any = field(default=staticmethod(lambda flow: None), init=False, compare=False)
    patched: Paths | None = field(default=None, init=False, compare=False)
    flow: Flow | None = field(default=None, init=False, compare=False)
    _takes_flow = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.paths, Labelled):
            self._set(paths=_labelled_paths(self.paths))
        if not isinstance(self.source, Labelled | None):
            self._set(source=_labelled_capture(self.source))

    def _description(self) -> str:
        return f"KeepOnly({self.paths!r}{'' if self.source is None else f', {self.source!r}'})"

    def _patched_in(self, host: Host) -> Paths:
        names = stream_of(host).names
        return names.is_path & ~names.mask(self.paths.value)

    def _source_sublayers(self, host: Host) -> list[Sublayer]:
        # A path that the model lacks is refused before any source runs.
        self._patched_in(host)
        return plan_for(self, host).sublayers if self.source is None else []

    def _with_source(self, source: Any) -> Edit:
        return copy.copy(self)._set(flow=source.flow) if self.source is None else self

    def _fitted(self, host: Host, plan: Plan) -> Edit:
        patched = self._patched_in(host)
        flow = self.flow or self._captured_flow(host)
        return super()._fitted(host, plan)._set(patched=patched, flow=flow)

    def _captured_flow(self, host: Host) -> Flow:
        if self.source is None:
            raise InputError(
                f"{self} has no source. Pass one from hw.capture, as in hw.KeepOnly(paths, source), or give "
                "hw.evaluate sources=, with a twin for each input."
            )
        layers, final = self.source.value
        require_captured_from(host, layers)
        stream = stream_of(host)
        if final is None or any(own.layer not in layers for own in stream.layers):
            raise InputError(
                "KeepOnly needs a source that holds every layer, and ran to the model's end. Capture it without "
                f"layers=; this one holds {list(layers)}."
            )
        return Flow.captured(stream, layers, final)
