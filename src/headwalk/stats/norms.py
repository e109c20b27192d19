"""The residual stream that enters a block, and how the layer's output lines up with it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from headwalk.engine.energy import real_queries, sublayer_output
from headwalk.errors import NotApplicableError
from headwalk.geometry.precision import fp64
from headwalk.stats.base import StreamedStatistic
from headwalk.stats.step import Step, Sums

_NO_COSINE = "A layer has no update_cosine where its output is unknown or has another width than its input."


class Norms(StreamedStatistic):
    """Keys: `max_norm_ratio`, `consensus_distance` and `update_cosine`; on graphs, `graph_dirichlet_energy`.

    No rescaling of the weights changes `update_cosine`, so it compares across models where energies do not.
    """

    def _plan(self, step: Step) -> Callable[[], Sums]:
        call = step.call
        if call.residual is None or call.residual.shape[:2] != step.rows.shape:
            raise NotApplicableError("the residual stream entering its block could not be read")
        u = fp64(real_queries(call, call.residual))
        chosen = u * step.row_mask.to(u.device)[..., None]
        sums = {
            "norms": pad(chosen.norm(dim=-1), (call.tokens.past, 0)),
            "total": chosen.sum(1),
            "rows": step.row_count,
        }
        output = None if call.output is None and call.no_transport else fp64(sublayer_output(call))
        if output is not None and output.shape == u.shape:
            sums["cosine"] = step.total(torch.cosine_similarity(u, output, dim=-1, eps=1e-150))
        else:
            step.facts.add(_NO_COSINE)
        if call.tokens.graph is not None and (edges := call.tokens.graph.edges) is not None:
            states = u.cpu()
            jumps = (
                (states[edges.inputs, edges.receivers] - states[edges.inputs, edges.senders]).square().sum(-1)
            )
            sums["jumps"] = step.total(edges.summed(jumps, len(u)).to(u.device))
        return lambda: sums

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        norms, rows = sums["norms"], sums["rows"]
        agreement = sums["total"].square().sum(-1) / (rows * norms.square().sum(-1))
        values = {
            "max_norm_ratio": (norms.amax(-1) / (norms.sum(-1) / rows)).square(),
            "consensus_distance": (1 - agreement).clamp(min=0).sqrt(),
        }
        if "cosine" in sums:
            values["update_cosine"] = sums["cosine"] / rows
        if "jumps" in sums:
            values["graph_dirichlet_energy"] = sums["jumps"] / (2 * norms.square().sum(-1))
        return values

    def _left_out(self, facts: set[str]) -> dict[str, str]:
        return {"update_cosine": _NO_COSINE} if _NO_COSINE in facts else {}
