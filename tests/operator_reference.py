"""The further statistics from whole (n d) x (n d) matrices. Imports nothing from headwalk."""

import numpy as np
import scipy.linalg
import torch


def propagator(layer):
    """T, such that (T f).flatten() == T @ f.flatten()."""
    n, d = layer.x.shape
    return (layer.A.mean(0)[..., None, None] * layer.O).permute(0, 3, 1, 2).reshape(n * d, n * d)


def contributions(layer):
    messages = (layer.x @ layer.V + layer.b_V[:, None]) @ layer.U
    return torch.einsum("hij,hjd->ijd", layer.A, messages).norm(dim=-1)


def laplacian(layer, previous=None):
    walk, out, T = layer.A.mean(0), layer.O, propagator(layer)
    values = {"skew_share": ((T - T.T) / 2).square().sum() / T.square().sum()}
    if not walk.triu(1).any():
        return values | dict.fromkeys(("reversibility_defect", "transpose_defect", "inverse_defect"), np.nan)
    measure = torch.tensor(
        scipy.linalg.null_space((walk / walk.sum(1, keepdim=True)).T - torch.eye(len(walk)), 1e-10)[:, 0]
    )
    flow, back, d = measure[:, None] / measure.sum() * walk, out.transpose(0, 1), out.shape[-1]
    weight = walk * (walk.T > 0) / (walk * (walk.T > 0)).sum()

    def square(matrices):
        return matrices.square().sum((-1, -2))

    return values | {
        "reversibility_defect": (flow - flow.T).abs().sum() / 2,
        "transpose_defect": (weight * square(out - back.mT) / (square(out) + square(back))).nansum(),
        "inverse_defect": (weight * square(out @ back - torch.eye(d)) / d).sum(),
    }


def further(layer, previous=None):
    u, sizes = layer.residual, contributions(layer)
    logs, keys = layer.A.log(), (layer.A > 0).sum(-1)
    spread = logs.amax(-1) - logs.nan_to_num(neginf=1).amin(-1)
    return {
        "first_token_contribution": sizes[:, 0].sum() / sizes.sum(),
        "max_norm_ratio": u.norm(dim=1).max() ** 2 / u.norm(dim=1).mean() ** 2,
        "consensus_distance": (u - u.mean(0)).norm() / u.norm(),
        "update_cosine": torch.cosine_similarity(u, layer.output).mean(),
        "logit_range": spread.mean(-1),
        "spread_bound": (1 / (1 + (keys - 1) * torch.exp(-spread))).mean(-1),
    }


def roles(A, ids):
    scores = {
        key: torch.zeros(len(A), dtype=A.dtype)
        for key in ("previous_token_score", "duplicate_token_score", "induction_score")
    }
    for i in range(len(ids)):
        for j in range(i + 1):
            wanted = (j == i - 1, j < i and ids[j] == ids[i], j > 0 and ids[j - 1] == ids[i])
            for total, is_wanted in zip(scores.values(), wanted, strict=True):
                total += is_wanted * A[:, i, j] / A.sum((1, 2))
    return scores
