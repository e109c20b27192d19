"""Dense float64 definitions, one unpadded input at a time. Imports nothing from headwalk."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import torch

_PRE_NORMS = [
    "ln_1",
    "input_layernorm",
    "ln_attn",
    "layernorm_before",
    "self_attn_layer_norm",
    "layer_norm",
    "layer_norm1",
    "norm",
    "norm1",
]
_ADD_ONE = ("GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm", "Qwen3_5RMSNorm")


def centring(width):
    return torch.eye(width, dtype=torch.float64) - 1 / width


@dataclass
class DenseNorm:
    """One call of a norm: its result is (state @ matrix) / sigma + bias."""

    module: torch.nn.Module
    state: torch.Tensor  # [token, d]

    @property
    def centre(self):
        width = self.state.shape[1]
        name = type(self.module).__name__
        return centring(width) if "LayerNorm" in name and name != "T5LayerNorm" else torch.eye(width).double()

    @property
    def gain(self):
        gain = getattr(self.module, "weight", torch.ones(self.state.shape[1]))
        return gain.detach().double() + (type(self.module).__name__ in _ADD_ONE)

    @property
    def bias(self):
        bias = getattr(self.module, "bias", None)
        return torch.zeros_like(self.gain) if bias is None else bias.detach().double()

    @property
    def matrix(self):
        return self.centre * self.gain

    @property
    def sigma(self):
        eps = getattr(self.module, "eps", None) or getattr(self.module, "variance_epsilon", 1e-5)
        return ((self.state.detach().double() @ self.centre).square().mean(-1) + eps).sqrt()

    @property
    def plain(self):
        return self.state.detach().double() @ self.centre / self.sigma[:, None]


@dataclass
class Ends:
    """What joins a sublayer to the stream. `value` is the norm whose result W_V reads."""

    pre: DenseNorm | None = None
    value: DenseNorm | None = None
    post: DenseNorm | None = None
    multiplier: float | torch.Tensor = 1.0

    def write(self, width):
        """The matrix that follows W_O, and each query's number."""
        matrix, scale = torch.eye(width).double(), torch.ones(1).double()
        if self.post is not None:
            matrix, scale = self.post.matrix, 1 / self.post.sigma
        matrix = matrix * self.multiplier
        if self.pre is not None:
            matrix, scale = matrix @ self.pre.centre, scale / self.pre.sigma
        return matrix, scale


def follow_norms(model):
    """Call this before the model runs. Gives the `Ends` of the layer that holds a module, by its norms' known names."""
    given, names = {}, {module: name for name, module in model.named_modules()}

    def keep(module, args):
        given[module] = args[0].flatten(0, -2).clone()

    for module in names:
        if "Norm" in type(module).__name__:
            module.register_forward_pre_hook(keep)

    def ends(inner):
        path = names[inner].split(".")
        block = model.get_submodule(
            ".".join(path[: max(n for n, part in enumerate(path) if part.isdigit()) + 1])
        )
        is_cross = "encoder_attn" in path or "EncDecAttention" in path
        own = ["encoder_attn_layer_norm"] * is_cross + _PRE_NORMS
        pre = next((getattr(block, name) for name in own if hasattr(block, name)), None)
        post = getattr(block, "post_attention_layernorm", None)
        post = post if hasattr(block, "post_feedforward_layernorm") else None
        pre, post = (None if norm is None else DenseNorm(norm, given[norm]) for norm in (pre, post))
        value = None if is_cross else pre
        if path[-1] == "kv_b_proj":
            latent = model.get_submodule(".".join(path[:-1])).kv_a_layernorm
            value = DenseNorm(latent, given[latent])
        return Ends(pre, value, post, getattr(block, "residual_multiplier", 1.0))

    return ends


@dataclass
class DenseLayer:
    A: torch.Tensor  # [head, query, key]
    x: torch.Tensor  # [token, d]
    V: torch.Tensor  # [head, d, d_head]
    U: torch.Tensor  # [head, d_head, d]
    b_V: torch.Tensor  # [head, d_head]
    output: torch.Tensor
    residual: torch.Tensor | None = None
    is_cross: bool = False
    mask: torch.Tensor | None = None  # [query, key]: the model's own, where an edit has removed edges from A
    ends: Ends | None = None
    unedited_V: torch.Tensor | None = None  # shows the KV groups, where an edit has changed V
    # In the residual basis: what centres the rows of M, and each query's number.
    centre: torch.Tensor | None = None
    scale: torch.Tensor | None = None

    def in_basis(self, basis="residual"):
        if basis == "stored" or self.ends is None:
            return self
        norm, (matrix, scale) = self.ends.value, self.ends.write(self.U.shape[2])
        layer = replace(self, U=self.U @ matrix, scale=scale.expand(self.A.shape[1]), ends=None)
        if norm is None:
            return layer
        # An edit may have changed what W_V read after the norm had run.
        is_edited = not torch.allclose(self.x, norm.plain * norm.gain + norm.bias, rtol=1e-4, atol=1e-5)
        x = (self.x - norm.bias) / norm.gain if is_edited else norm.plain
        b_V = None if self.b_V is None else self.b_V + norm.bias @ self.V
        return replace(layer, x=x, V=norm.gain[:, None] * self.V, b_V=b_V, centre=norm.centre)

    @property
    def M(self):
        return self.V @ self.U if self.centre is None else self.centre @ self.V @ self.U

    @property
    def O(self):  # noqa: E743
        """Every edge's d x d transport."""
        transports = torch.einsum("hij,hde->ijde", self.A / self.A.sum(0).clamp(min=1e-300), self.M)
        return transports if self.scale is None else transports * self.scale[:, None, None, None]


def chance(sizes, V):
    """[query, key], from each head's norm on each edge, [head, query, key]. Heads with one W_V are a group."""
    squares = torch.stack(
        [sizes[[torch.equal(own, v) for own in V]].square().sum(0) for v in V.unique(dim=0)]
    )
    return (1 / V.shape[1] + squares.square().sum(0) / (V.shape[2] * squares.sum(0).square())).sqrt()


def projections(model):
    """Per layer: the module that computes v, the columns of it that are v, and the output module."""
    found = []
    config = model.config
    heads = config.num_attention_heads
    for name, module in model.named_modules():
        leaf = name.rsplit(".", 1)[-1]
        parent = model.get_submodule(name.rpartition(".")[0])
        if leaf == "c_attn":
            found.append((module, torch.arange(2 * config.n_embd, 3 * config.n_embd), parent.c_proj))
        elif leaf == "query_key_value":
            groups = (
                1 if getattr(parent, "multi_query", False) and not parent.new_decoder_architecture else heads
            )
            groups = config.num_kv_heads if getattr(config, "new_decoder_architecture", False) else groups
            columns = torch.arange(module.out_features).view(groups, -1, config.hidden_size // heads)[:, -1]
            found.append((module, columns.flatten(), parent.dense))
        elif leaf == "kv_b_proj":
            columns = torch.arange(module.out_features).view(heads, -1)[:, -config.v_head_dim :]
            found.append((module, columns.flatten(), parent.o_proj))
        elif leaf == "v":
            found.append((module, torch.arange(module.out_features), parent.o))
        elif leaf == "qkv_proj":
            width = config.num_key_value_heads * parent.head_dim
            found.append((module, torch.arange(module.out_features)[-width:], parent.o_proj))
        elif leaf == "v_proj":
            found.append(
                (
                    module,
                    torch.arange(module.out_features),
                    getattr(parent, "o_proj", None) or parent.out_proj,
                )
            )
        elif leaf == "value":
            found.append(
                (
                    module,
                    torch.arange(module.out_features),
                    model.get_submodule(name.replace("self.value", "output.dense")),
                )
            )
    return found


def matrix(linear):
    return (linear.weight.T if isinstance(linear, torch.nn.Linear) else linear.weight).detach()


def in_float64(model):
    model = copy.deepcopy(model).double().eval()
    model.set_attn_implementation("eager")
    model.config._attn_implementation = "eager"
    if hasattr(model.config, "num_local_experts"):
        model.set_experts_implementation("eager")
    return model


def head_weights(value, columns, out, heads):
    U = matrix(out).reshape(heads, -1, matrix(out).shape[1])
    V = matrix(value)[:, columns].reshape(len(matrix(value)), -1, U.shape[1]).transpose(0, 1)
    b_V = (torch.zeros_like(matrix(value)[0]) if value.bias is None else value.bias.detach())[columns].view(
        len(V), -1
    )
    group = torch.arange(heads) // (heads // len(V))
    return V[group], U, b_V[group]


@torch.no_grad()
def dense_layers(model, one_input, converted=False):
    model = model if converted else in_float64(model)
    seen, handles, ends = {}, [], follow_norms(model)
    for value, _, out in projections(model):
        handles.append(
            value.register_forward_hook(lambda m, args, _: seen.update({m: args[0].flatten(0, -2)}))
        )
        handles.append(out.register_forward_hook(lambda m, _, result: seen.update({m: result[0]})))
    batch = torch.tensor([one_input]) if isinstance(one_input, list) else one_input[None].double()
    result = model(batch, output_attentions=True, output_hidden_states=True)
    for handle in handles:
        handle.remove()
    layers = []
    for (value, columns, out), A, residual in zip(
        projections(model), result.attentions, result.hidden_states, strict=False
    ):
        weights = head_weights(value, columns, out, A.shape[1])
        layers.append(
            DenseLayer(A[0].double(), seen[value], *weights, seen[out], residual[0], ends=ends(value))
        )
    return layers


def layer_statistics(layer, previous=None, rows=None, threshold=None, uniform=False, basis="residual"):
    layer = layer.in_basis(basis)
    A, x, O = layer.A, layer.x, layer.O  # noqa: E741
    heads, n, _ = A.shape
    rows = list(range(n)) if rows is None else rows
    walk = A.mean(0)[rows]
    s = A[:, rows].mean(1)
    if threshold is None:
        seen = ((A > 0).any(0) if layer.mask is None else layer.mask).double()
        threshold = (1.5 * (seen / seen.sum(1, keepdim=True).clamp(min=1))[rows].mean(0)).clamp(min=0.3)
    d = O.shape[-1]
    G = O[rows].mT @ O[rows]
    c = G.diagonal(dim1=-1, dim2=-2).mean(-1)
    eye = torch.eye(d, dtype=A.dtype)
    deviation = torch.linalg.matrix_norm(G / c[..., None, None] - eye) / d
    off_diagonal = ((G * (1 - eye)).square().sum((-1, -2)) / (d * (d - 1))).sqrt()
    weight = (walk > 0).double() if uniform else walk
    sizes = A / A.sum(0).clamp(min=1e-300) * torch.linalg.matrix_norm(layer.M)[:, None, None]
    level = chance(sizes, layer.V if layer.unedited_V is None else layer.unedited_V)
    cosine = np.nan
    if previous is not None:
        earlier = previous.A.mean(0)[rows]
        cosine = (walk * earlier).sum() / (walk.norm() * earlier.norm())
    values = {
        "first_token_score": s[:, 0],
        "first_token_sink_rate": (s > threshold)[:, 0].double(),
        "sink_score": s.max(1).values,
        "sink_rate": (s > threshold).double().mean(0).max(),
        "peak_share": A.shape[2] * s.mean(0).max(),
        "entropy": -torch.xlogy(A, A)[:, rows].sum(-1).mean(-1),
        "row_mass": A[:, rows].sum(-1).mean(-1),
        "walk_norm": walk.norm(),
        "walk_drift": 1 - cosine,
        "isometry_deviation": (weight * deviation)[c > 0].sum() / weight[c > 0].sum(),
        "isometry_chance": (weight * level[rows])[c > 0].sum() / weight[c > 0].sum(),
        "gram_diagonal": (weight * c).sum() / weight.sum(),
        "gram_off_diagonal": (weight * off_diagonal).sum() / weight.sum(),
    }
    if x.shape[1] == d and not layer.is_cross:
        # As x O, unless an edit has given x a mean, which the layer then does pass on.
        moved = torch.einsum("jd,ijde->ije", x, replace(layer, centre=None).O[rows])
        own = x[rows, None]
        square = x[rows].square().sum()
        values |= {
            "connection_energy": (walk * (own - moved).square().sum(-1)).sum() / (2 * square),
            "dirichlet_energy": (walk * (own - x).square().sum(-1)).sum() / (2 * square),
            "transport_gain": (walk * moved.square().sum(-1)).sum() / square,
            "transport_alignment": (own * heads * walk[..., None] * moved).sum() / (heads * square),
        }
    return {key: np.asarray(value) for key, value in values.items()}


def stack_statistics(inputs_layers, statistic=layer_statistics, **options):
    """Arrays [input, layer, ...] by key, from each input's list of dense layers."""
    table = [
        [
            statistic(layer, previous, **options)
            for layer, previous in zip(layers, [None, *layers], strict=False)
        ]
        for layers in inputs_layers
    ]
    return {key: np.array([[values[key] for values in row] for row in table]) for key in table[0][0]}


def statistics(model, inputs, **options):
    model = in_float64(model)
    return stack_statistics([dense_layers(model, one, converted=True) for one in inputs], **options)


def assert_matches(report, expected, keys=None, prefix="", rtol=1e-4):
    """The absolute term is fp32's rounding, for values that cancel to almost nothing."""
    for key in keys or expected:
        np.testing.assert_allclose(
            report[prefix + key], expected[key].mean(0), rtol=rtol, atol=1e-6, err_msg=key
        )
        if "input" in report.data.dims:
            np.testing.assert_allclose(
                report.per_input(prefix + key), expected[key], rtol=rtol, atol=1e-6, err_msg=key
            )


def assert_same(a, b, keys=None, rtol=1e-4):
    assert keys or a.keys() == b.keys()
    for key in keys or a.keys():
        np.testing.assert_allclose(a[key], b[key], rtol=rtol, atol=1e-6, err_msg=key)


SINKS = [
    "first_token_score",
    "first_token_sink_rate",
    "sink_score",
    "sink_rate",
    "peak_share",
    "entropy",
    "row_mass",
]
WALK = ["walk_norm", "walk_drift"]
TRANSPORT = ["isometry_deviation", "gram_diagonal", "gram_off_diagonal", "isometry_chance"]
ENERGY = ["connection_energy", "dirichlet_energy", "transport_gain", "transport_alignment"]
