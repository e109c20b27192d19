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


class Norms(StreamedStatistic):
    """Keys: `max_norm_ratio`, `consensus_distance` and `update_cosine`.

    No rescaling of the weights changes `update_cosine`, so it compares across models where energies do not.
    """

    def _plan(self, step: Step) -> Callable[[], Sums]:
        call = step.call
        if call.residual is None or call.residual.shape[:2] != step.rows.shape:
            raise NotApplicableError("the residual stream entering its block could not be read")
        u, output = fp64(real_queries(call, call.residual)), fp64(sublayer_output(call))
        if output.shape != u.shape:
            raise NotApplicableError("its output and the residual stream have different widths")
        chosen = u * step.row_mask.to(u.device)[..., None]
        sums = {
            "norms": pad(chosen.norm(dim=-1), (call.tokens.past, 0)),
            "total": chosen.sum(1),
            "cosine": step.total(torch.cosine_similarity(u, output, dim=-1, eps=1e-150)),
            "rows": step.row_count,
        }
        return lambda: sums

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        norms, rows = sums["norms"], sums["rows"]
        agreement = sums["total"].square().sum(-1) / (rows * norms.square().sum(-1))
        return {
            "max_norm_ratio": (norms.amax(-1) / (norms.sum(-1) / rows)).square(),
            "consensus_distance": (1 - agreement).clamp(min=0).sqrt(),
            "update_cosine": sums["cosine"] / rows,
        }
