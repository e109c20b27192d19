"""The residual stream that enters a block, and how the layer's output lines up with it.

It reads only states, so it asks nothing of the sweep.
"""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from headwalk.engine.messages import real_queries, sublayer_output
from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall
from headwalk.record.facts import Fact
from headwalk.stats.base import Statistic
from headwalk.stats.keys import NOT_NEGATIVE, UP_TO_ONE, Key, Keys, Range
from headwalk.stats.measurement import Measurement
from headwalk.stats.rows import RowChoice
from headwalk.stats.sums import FinalSums, Sums
from headwalk.transport.precision import fp64

_NO_COSINE = "A layer has no update_cosine where its output is unknown or has another width than its input."


class Norms(Statistic):
    """Keys: `max_norm_ratio`, `consensus_distance` and `update_cosine`; on graphs, `graph_dirichlet_energy`."""

    _question = "What happens to the residual stream?"
    _keys: ClassVar[Keys] = {
        "max_norm_ratio": Key("layer", "max ‖u_j‖² / (mean ‖u_j‖)²", "Largest squared norm ratio",
            "Large where one token's state dwarfs the rest.", "It does not show that this token is the sink.",
            NOT_NEGATIVE),
        "consensus_distance": Key("layer", "‖u - mean u‖_F / ‖u‖_F †", "Distance from consensus",
            "Zero where every token has the same state.", "One huge state can keep it high while the rest collapse.",
            UP_TO_ONE),
        "update_cosine": Key("layer", "The mean cosine between u_i and the sublayer's output †",
            "Cosine of state and update", "Negative where attention writes against the stream.",
            "It does not show the update's size.", Range(-1, 1), if_absent=_NO_COSINE),
        "graph_dirichlet_energy": Key("layer", "On graphs: Σ ‖u_i - u_j‖² over `edge_index`, over 2 Σ ‖u_i‖²",
            "Energy over the graph's edges", "Low where neighbouring nodes have like states.",
            "It grows with the mean degree.", NOT_NEGATIVE),
    }  # fmt: skip
    _needs_weights = True
    _needs_residual = True

    def _rows(self, call: AttentionCall, max_rows: int | None) -> RowChoice:
        return RowChoice(self.queries, visits_all=True)

    def _without_transport(self, sums: Sums, reason: str, layer: int, facts: set[Fact]) -> Sums:
        # It reads the weights only to rebuild an output that dropout has changed, and the layer waits for that check.
        return sums

    def _takes_stack(self, call: AttentionCall) -> bool:
        return True

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        call = at.call
        if call.residual is None or call.residual.shape[:2] != at.rows.shape:
            raise NotApplicableError("the residual stream entering its block could not be read")
        u = fp64(real_queries(call, call.residual))
        chosen = u * at.row_mask.to(u.device)[..., None]
        sums = {"norms": pad(chosen.norm(dim=-1), (call.tokens.past, 0)), "total": chosen.sum(1)}
        output = None if call.output is None and call.no_transport else fp64(sublayer_output(call))
        if output is not None and output.shape == u.shape:
            sums["cosine"] = at.total(torch.cosine_similarity(u, output, dim=-1, eps=1e-150))
        edges = None if call.tokens.graph is None else call.tokens.graph.edges
        if edges is not None:
            states = u.cpu()
            gaps = states[edges.inputs, edges.receivers] - states[edges.inputs, edges.senders]
            jumps = gaps.square().sum(-1)
            sums["jumps"] = at.total(edges.summed(jumps, len(u)).to(u.device))
        return lambda: sums

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        norms, rows = sums["norms"], sums.rows
        agreement = sums["total"].square().sum(-1) / (rows * norms.square().sum(-1))
        values = {
            "max_norm_ratio": (norms.amax(-1) / (norms.sum(-1) / rows)).square(),
            "consensus_distance": (1 - agreement).clamp(min=0).sqrt(),
        }
        if "cosine" in sums:
            values["update_cosine"] = sums.mean("cosine")
        if "jumps" in sums:
            values["graph_dirichlet_energy"] = sums["jumps"] / (2 * norms.square().sum(-1))
        return values
