"""Layers with gates and norms in dense float64, one unpadded input at a time. Imports nothing from headwalk."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from reference import Ends, chance, follow_norms, head_weights, in_float64


@dataclass
class GatedLayer:
    A: torch.Tensor  # [head, query, key]
    x: torch.Tensor  # [key, d_in]
    state: torch.Tensor  # [token, d]
    V: torch.Tensor  # [head, d_in, d_head]
    U: torch.Tensor  # [head, d_head, d]
    b_V: torch.Tensor  # [head, d_head]
    s: torch.Tensor  # [head, key]
    g: torch.Tensor  # [query, head, d_head]
    output: torch.Tensor | None = None
    ends: Ends | None = None

    def in_basis(self, basis="residual"):
        if basis == "stored" or self.ends is None:
            return self
        pre, value, (matrix, scale) = self.ends.pre, self.ends.value, self.ends.write(self.U.shape[2])
        state = pre.plain if self.state is not self.x else value.plain
        V, U, g = value.matrix @ self.V, self.U @ matrix, self.g * scale[:, None, None]
        return replace(self, x=value.plain, state=state, V=V, U=U, g=g, ends=None)

    @cached_property
    def M(self):
        return torch.einsum("hj,hdk,ihk,hke->hijde", self.s, self.V, self.g, self.U)

    @cached_property
    def O(self):  # noqa: E743
        return torch.einsum("hij,hijde->ijde", self.A / self.A.sum(0).clamp(min=1e-300), self.M)

    @cached_property
    def messages(self):
        """[head, query, key, d], value bias included."""
        v = self.s[..., None] * (self.x @ self.V + self.b_V[:, None])
        return torch.einsum("hjk,ihk,hke->hije", v, self.g, self.U)

    @cached_property
    def writes(self):
        return self.A[..., None] * self.messages

    @cached_property
    def energies(self):
        """[query, key]"""
        moved = torch.einsum("jd,ijde->ije", self.x, self.O)
        return self.A.mean(0) * (self.state[:, None] - moved).square().sum(-1)


def _inverse_rms(values, eps):
    return (values.square().mean(-1) + eps).rsqrt()


@torch.no_grad()
def gated_layers(model, ids):
    """Of Qwen3.5, Gemma 3n and 4, DeepSeek-V3 or BitNet. Each is checked against the layer's own output."""
    model, given, result = in_float64(model), {}, {}

    ends = follow_norms(model)

    def keep(module, args, output):
        given[module], result[module] = args[0][0] if args else None, output

    modules = [m for name, m in model.named_modules() if name.endswith("self_attn")]
    for module in modules:
        for part in (module, *module.children()):
            part.register_forward_hook(keep)
    model(torch.tensor([ids]), use_cache=False)
    layers, config, n = [], model.config, len(ids)
    for module in modules:
        A, source = result[module][1][0].double(), module
        heads, is_latent = len(A), hasattr(module, "kv_b_proj")
        if getattr(module, "is_kv_shared_layer", False):
            kind = config.layer_types[module.layer_idx]
            owners = [m for m in modules if not m.is_kv_shared_layer]
            source = [m for m in owners if config.layer_types[m.layer_idx] == kind][-1]
        value = module.kv_b_proj if is_latent else source.v_proj or source.k_proj
        columns = torch.arange(value.out_features)
        columns = columns.view(heads, -1)[:, -config.v_head_dim :].flatten() if is_latent else columns
        (V, U, b_V), x = head_weights(value, columns, module.o_proj, heads), given[value].flatten(0, -2)
        v = x @ V + b_V[:, None]
        s, g = torch.ones_like(v[..., 0]), torch.ones_like(v).transpose(0, 1)
        if hasattr(source, "v_norm"):
            s = _inverse_rms(v, config.rms_norm_eps)
        if hasattr(module, "attn_sub_norm"):
            norm = module.attn_sub_norm
            g = (
                g
                * _inverse_rms(given[norm], config.rms_norm_eps)[:, None, None]
                * norm.weight.view(heads, -1)
            )
        if "qwen3_5" in config.model_type:
            g = result[module.q_proj].view(n, heads, 2, -1)[:, :, 1].sigmoid()
        state = given[module.kv_a_proj_with_mqa] if is_latent else x
        own = replace(ends(module.o_proj), value=ends(value).value)
        layer = GatedLayer(A, x, state, V, U, b_V, s, g, result[module][0][0], own)
        b_O = 0 if module.o_proj.bias is None else module.o_proj.bias
        torch.testing.assert_close(layer.writes.sum((0, 2)) + b_O, layer.output, rtol=1e-5, atol=1e-5)
        layers.append(layer)
    return layers


@torch.no_grad()
def conv_layer(conv, x, edge_index):
    """`TransformerConv(beta=True)`, on a graph with no parallel edges."""
    heads, size, n, x = conv.heads, conv.out_channels, len(x), x.double()
    q, k, v, skip = (
        x @ part.weight.double().T + part.bias
        for part in (conv.lin_query, conv.lin_key, conv.lin_value, conv.lin_skip)
    )
    q, k, v = (part.view(n, heads, size).transpose(0, 1) for part in (q, k, v))
    is_edge = torch.zeros(n, n, dtype=torch.bool).index_put(
        (edge_index[1], edge_index[0]), torch.tensor(True)
    )
    A = (q @ k.mT / size**0.5).masked_fill(~is_edge, -torch.inf).softmax(-1).nan_to_num()
    eye = torch.eye(heads * size if conv.concat else size, dtype=x.dtype)
    U = eye.view(heads, size, -1) if conv.concat else eye.expand(heads, -1, -1) / heads
    out = (A @ v @ U).sum(0)
    gate = 1 - (torch.cat([out, skip, out - skip], 1) @ conv.lin_beta.weight.double().T).sigmoid()
    V, b_V = (
        conv.lin_value.weight.double().view(heads, size, -1).mT,
        conv.lin_value.bias.double().view(heads, -1),
    )
    g = gate[..., None].expand(n, heads, size)
    return GatedLayer(A, x, x, V, U, b_V, torch.ones_like(A[:, 0]), g, gate * out)


def statistics(layer, rows=slice(None), keys=slice(None), uniform=False, basis="residual"):
    """`keys` narrows `Transport` and `Energy` alone. `write_from` is for the keys from 2 on."""
    stored, layer = layer.writes[:, rows], layer.in_basis(basis)
    A, own, O = layer.A[:, rows], layer.state[rows, None], layer.O[rows]  # noqa: E741
    walk, d, N = torch.zeros_like(A[0]), O.shape[-1], own.square().sum()
    walk[:, keys] = A.mean(0)[:, keys]
    G, eye = O.mT @ O, torch.eye(d, dtype=A.dtype)
    c = G.diagonal(0, 2, 3).mean(-1)
    deviation = torch.linalg.matrix_norm(G / c[..., None, None] - eye) / d
    off_diagonal = torch.linalg.matrix_norm(G * (1 - eye)) / (d * (d - 1)) ** 0.5
    weight = (walk > 0).double() if uniform else walk
    moved, by_head = (
        torch.einsum("jd,ijde->ije", layer.x, O),
        torch.einsum("jd,hijde->hije", layer.x, layer.M[:, rows]),
    )
    writes = layer.writes[:, rows]
    sizes, together = writes.norm(dim=-1), writes.sum(0).norm(dim=-1)
    level = chance(layer.A / layer.A.sum(0).clamp(min=1e-300) * torch.linalg.matrix_norm(layer.M), layer.V)
    values = {
        "isometry_deviation": (weight * deviation)[c > 0].sum() / weight[c > 0].sum(),
        "isometry_chance": (weight * level[rows])[c > 0].sum() / weight[c > 0].sum(),
        "gram_diagonal": (weight * c).sum() / weight.sum(),
        "gram_off_diagonal": (weight * off_diagonal).sum() / weight.sum(),
        "connection_energy": (walk * (own - moved).square().sum(-1)).sum() / (2 * N),
        "dirichlet_energy": (walk * (own - layer.state).square().sum(-1)).sum() / (2 * N),
        "transport_gain": (walk * moved.square().sum(-1)).sum() / N,
        "transport_alignment": (walk * (own * moved).sum(-1)).sum() / N,
        "head_write": writes.sum(2).norm(dim=-1).mean(-1),
        "head_first_token_share": sizes[..., 0].sum(1) / sizes.sum((1, 2)),
        "head_gain": (A * by_head.square().sum(-1)).sum((1, 2)) / N,
        "head_alignment": (A * (own * by_head).sum(-1)).sum((1, 2)) / N,
        "head_energy": (A * (own - by_head).square().sum(-1)).sum((1, 2)) / (2 * N),
        "first_token_cancellation": 1 - together[:, 0].sum() / sizes[..., 0].sum(),
        "first_token_contribution": stored.sum(0).norm(dim=-1)[:, 0].sum() / stored.sum(0).norm(dim=-1).sum(),
        "write_from": stored[:, :, 2:].sum(2).norm(dim=-1).mean(-1, keepdim=True),
    }
    return {key: np.asarray(value) for key, value in values.items()}


def by_input(inputs_layers, **options):
    """Arrays [input, layer, ...] by key."""
    table = [[statistics(layer, **options) for layer in layers] for layers in inputs_layers]
    return {key: np.array([[values[key] for values in row] for row in table]) for key in table[0][0]}
