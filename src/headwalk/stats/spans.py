"""How much each head reads from named sets of tokens.

As a rule the rows are averaged. With `per_query` they are kept, end to end with their positions, and are laid out by
position only once the inputs have ended.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk._typing import Positions, checked
from headwalk.engine.scales import real_gate
from headwalk.engine.span_reductions import Span, SpanReads, TopKeys
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import AttentionCall
from headwalk.record.facts import Fact, layers_by_value
from headwalk.record.reindexing import ChosenRows
from headwalk.record.stacks import for_each_input
from headwalk.select import Selection, keys_for_rows
from headwalk.stats.base import Statistic
from headwalk.stats.keys import NOT_NEGATIVE, SHARE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.rows import RowChoice
from headwalk.stats.sums import JOINED, FinalSums, Sums, along_inputs
from headwalk.transport.ov import head_grams
from headwalk.transport.precision import fp64

_NO_WRITE = "no write"


class AttentionTo(Statistic):
    """Keys: `attention_to`, `write_from` and `top_key_in`, by layer, head and `span`.

    An input in which a span has no token is left out of its means. A span that has none in any input is an error.

    Args:
        spans: Names for selections of keys, such as `{"name": hw.matching(" Mary"), "first": 0}`. They may overlap.
        per_query: Keep the rows apart, along a dimension `query` of positions. `max_rows` then does not apply.
    """

    _question = "What does each head read?"
    _keys: ClassVar[Keys] = {
        "attention_to": Key("head, span", "mean_i Σ_{j in the span} A^h_ij", "Attention on the span",
            "The mean attention that a head gives the span's tokens.",
            "A longer span gets more, and attention does not show that anything is carried.", SHARE),
        "write_from": Key("head, span", "mean_i ‖Σ_{j in the span} A^h_ij m^h_j‖", "Write from the span",
            "The size of what a head adds to the stream from the span, value bias included.",
            "It does not show whether anything later reads it.", NOT_NEGATIVE),
        "top_key_in": Key("head, span", "The share of rows whose most-attended key is in the span",
            "Rows whose top key is in the span", "How often a head's strongest edge goes to the span.",
            "A sink that is not in the span can win every row.", SHARE),
    }  # fmt: skip
    _needs_weights = True

    @checked
    def __init__(
        self,
        spans: Mapping[str, Positions],
        *,
        per_query: bool = False,
        prefix: str = "",
        queries: Positions | None = None,
    ) -> None:
        super().__init__(prefix=prefix, queries=queries)
        if not spans or not all(isinstance(name, str) for name in spans):
            raise InputError(
                "spans maps names to selections of keys, as in {'first': 0}, and needs at least one."
            )
        self.spans = {name: Selection.parse_keys(keys, f"span {name!r}") for name, keys in spans.items()}
        self.per_query = per_query
        dims = ("head", f"{prefix}span", "query") if per_query else ("head", f"{prefix}span")
        self.dims = dict.fromkeys(self._keys, dims)

    def _coordinates(self) -> dict[str, list[Any]]:
        return {f"{self.prefix}span": list(self.spans)}

    def _rows(self, call: AttentionCall, max_rows: int | None) -> RowChoice:
        return RowChoice(self.queries, None if self.per_query else max_rows)

    def _slots(self, at: Measurement, name: str) -> Bool[Tensor, "batch slot"]:
        return at.choose_keys(self.spans[name].in_any_zone, f"the span {self.prefix + name!r}")

    def _span(self, at: Measurement, name: str) -> Span:
        call = at.call
        return at.once(
            (id(self), name, call.key_layout, call.rows),
            lambda: Span(keys_for_rows(self.spans[name], call, at.choose_keys), call.v.device),
        )

    def _new_tokens(self, at: Measurement) -> Float[Tensor, "inputs span"]:
        """How many tokens of each span this call brings. An input lacks the span if they add up to 0."""
        tokens = at.call.key_tokens

        def counted() -> Tensor:
            slots = torch.stack([self._slots(at, name) for name in self.spans], 1)
            return (slots & at.new_keys[:, None]).sum(-1)

        return at.per_input((id(self), "span tokens", tokens), counted)

    def _takes_stack(self, call: AttentionCall) -> bool:
        return True

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        call, attention = at.call, at.call.attention
        try:
            of_layers = [weights.derived(head_grams) for weights in call.each_weights()]
            grams = for_each_input(of_layers, len(call.v)).to(attention.dtype)
        except NotApplicableError as reason:
            grams = None
            at.note(*(Fact(_NO_WRITE, str(reason), own.layer) for own in at.each_layer))
        spans = [self._span(at, name) for name in self.spans]
        gate = real_gate(call)
        reads = [at.sweep.add(SpanReads(attention, span, call.v, grams, gate)) for span in spans]
        top = at.sweep.shared(TopKeys)

        def collect() -> Sums:
            by_span = [
                torch.stack([read.mass.mT, read.write, top.are_in(span.chosen).to(attention.dtype)], 1)
                for read, span in zip(reads, spans, strict=True)
            ]
            rows = torch.stack(by_span, 3)
            sums = {"unwritten": at.row_count * (grams is None), "tokens": self._new_tokens(at)}
            if not self.per_query:
                at.show_tokens({"attention_to": rows[:, 0]})
                if grams is not None:
                    at.show_tokens({"write_from": rows[:, 1]})
                return sums | {"terms": at.total(rows)}
            chosen = at.once(("chosen rows", at.weighting), lambda: ChosenRows.where(at.rows))
            positions = at.per_input(
                ("chosen positions", at.weighting),
                lambda: chosen.of(call.query_positions).where(chosen.real, -1),
            )
            terms = fp64(chosen.of(rows, 4)).where(positions[:, None, None, None] >= 0, 0)
            return sums | {"terms" + JOINED: terms, "positions" + JOINED: positions}

        return collect

    def _without_transport(self, sums: Sums, reason: str, layer: int, facts: set[Fact]) -> Sums:
        facts.add(Fact(_NO_WRITE, reason, layer))
        return sums | {"unwritten": sums["unwritten"] + 1}

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        has_span = sums["tokens"][:, None, None] > 0
        if self.per_query:
            rows, positions = sums["terms" + JOINED], sums["positions" + JOINED]
            labels = sums.positions = tuple(int(place) for place in positions.cpu().unique() if place >= 0)
            # Filling goes to one place past the end.
            places = torch.searchsorted(positions.new_tensor(labels), positions).where(
                positions >= 0, len(labels)
            )
            terms = rows.new_full((*rows.shape[:-1], len(labels) + 1), torch.nan)
            terms = terms.scatter_(4, places[:, None, None, None].expand_as(rows), rows)[..., :-1]
            terms = terms.where(has_span[..., None], torch.nan)
        else:
            terms = sums.mean("terms").where(has_span, torch.nan)
        values = dict(zip(AttentionTo._keys, terms.unbind(1), strict=True))
        is_written = along_inputs(sums["unwritten"], values["write_from"]) == 0
        return values | {"write_from": values["write_from"].where(is_written, torch.nan)}

    def _notes(self, lengths: Mapping[int, int], facts: Collection[Fact]) -> list[str]:
        by_reason = sorted(layers_by_value(_NO_WRITE, facts).items())
        return [f"write_from is NaN in layers {layers}: {reason}." for reason, layers in by_reason]
