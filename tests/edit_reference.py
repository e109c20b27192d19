"""Every edit in dense float64, on one unpadded input. Imports nothing from headwalk.

An edit here is a dict: its `kind`, its settings, and optionally `layers`, `heads` and `queries`.
"""

import torch
from reference import DenseLayer, follow_norms, head_weights, in_float64, projections
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask


def _attention(module, q, k, v, mask, **options):
    return module.dense_attention(q[0], k[0], v[0], mask, options)[None], None


AttentionInterface.register("dense_edits", _attention)
AttentionMaskInterface.register("dense_edits", eager_mask)


def _edges(edit, A):
    heads, n, _ = A.shape
    rows = torch.zeros(heads, n, 1, dtype=torch.bool)
    for head in edit.get("heads", range(heads)):
        rows[head, edit.get("queries", slice(None))] = True
    keys = edit.get("keys", [])
    if callable(keys):
        # Of the queries' and the keys' positions.
        return rows, rows & keys(torch.arange(n)[:, None], torch.arange(n))
    columns = torch.zeros(n, dtype=torch.bool)
    columns[[int(A.mean((0, 1)).argmax())] if keys == "sink" else keys] = True
    return rows, rows & columns


def _softmax(scores, sinks):
    if sinks is None:
        return scores.softmax(-1).nan_to_num()
    return torch.cat([scores, sinks[:, None, None].expand(-1, scores.shape[1], 1)], -1).softmax(-1)[..., :-1]


def _scored(products, mask, options):
    cap = options.get("softcap")
    scores = cap * torch.tanh(products / cap) if cap else products
    return scores if mask is None else scores.masked_fill(mask[0] < -1e4, -torch.inf)


class EditedLayer:
    ends = None

    def __init__(self, edits, V, U, b_V):
        self.edits, self.V, self.U, self.b_V = edits, V, U, b_V
        self.unedited_V = V

    def each(self, *kinds):
        return [edit for edit in self.edits if edit["kind"] in kinds]

    def patches(self, site):
        return [edit for edit in self.each("patch") if edit["site"] == site]

    def scale(self, kind, args, kwargs):
        state = (args[0] if args else kwargs["hidden_states"]).clone()
        for edit in self.each(kind):
            state[0, edit["token"], edit.get("dims", slice(None))] *= edit["factor"]
        return ((state, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": state})

    def steered(self, output):
        """`output` is [..., query, d_model]."""
        for edit in self.each("steer"):
            output = output.clone()
            output[..., edit.get("queries", slice(None)), :] += edit["vector"]
        return output

    def __call__(self, q, k, v, mask, options):
        k, v = (t.repeat_interleave(len(q) // len(t), 0) for t in (k, v))
        scale, blank = (
            options.get("scaling") or q.shape[-1] ** -0.5,
            torch.zeros(len(q), q.shape[1], k.shape[1]),
        )
        for edit in self.patches("q"):
            q = torch.where(_edges(edit, blank)[0], edit["source"].q, q)
        self.q, self.k, products = q, k, q @ k.mT * scale
        for edit in self.patches("k"):
            products = torch.where(_edges(edit, blank)[0], q @ edit["source"].k.mT * scale, products)
        self.score, scores = (
            (lambda q, k: _scored(q @ k.mT * scale, mask, options)),
            _scored(products, mask, options),
        )
        self.before_cap = products if options.get("softcap") else None
        n = len(self.x)
        parts = [
            products.permute(1, 2, 0),
            self.x[:, None].expand(n, n, -1),
            v.transpose(0, 1).flatten(1).expand(n, n, -1),
        ]
        return self.attend(scores, v, torch.cat(parts, -1), options.get("s_aux"))

    def attend(self, scores, v, descriptor, sinks=None, edge_values=None):
        """`edge_values` is [head, query, key, d_head]."""
        heads, n, _ = scores.shape
        self.mask = _softmax(scores, sinks).gt(0).any(0)
        extra = torch.zeros(heads, n, n, v.shape[-1]).to(v) if edge_values is None else edge_values
        for edit in self.each("temperature", "renormalize", "kernel", "scores", "scale"):
            rows, edges = _edges(edit, _softmax(scores, sinks))
            if edit["kind"] == "temperature":
                scores = torch.where(rows, scores / edit["t"], scores)
            elif edit["kind"] == "scale":
                scores = (scores.exp() * torch.where(edges, edit["factor"], 1.0)).log()
            elif edit["kind"] == "kernel":
                scores = torch.where(rows & scores.isfinite(), edit["scores"], scores)
            else:
                narrowed = scores.masked_fill(edges, -torch.inf)
                if edit["kind"] == "scores":
                    narrowed = torch.where(rows & scores.isfinite(), edit["function"](scores), scores)
                scores = torch.where(narrowed.isfinite().any(-1, keepdim=True), narrowed, scores)
        self.scores = scores
        if getattr(self, "before_cap", None) is not None:
            self.scores = self.before_cap.masked_fill(~scores.isfinite(), -torch.inf)
        A = _softmax(scores, sinks)
        self.final_scores, self.sinks = scores, sinks
        for edit in self.each("drop", "pattern", "patch"):
            rows, edges = _edges(edit, A)
            if edit["kind"] == "patch":
                A = torch.where(rows, edit["source"].A, A) if edit["site"] == "pattern" else A
                continue
            A = (
                torch.where(rows & (A > 0), edit["function"](A), A)
                if "function" in edit
                else A.masked_fill(edges, 0)
            )
        off_diagonal = 1 - torch.eye(heads, dtype=v.dtype)
        for edit in self.each("low_rank", "route", "values"):
            if edit["kind"] == "values":
                v = torch.where(_edges(edit, A)[0], edit["function"](v), v)
                continue
            if edit["kind"] == "route":
                mixing = torch.eye(heads) + edit["matrix"].double() * off_diagonal
                v, extra, self.V, self.b_V = (
                    torch.einsum("rs,s...->r...", mixing, t) for t in (v, extra, self.V, self.b_V)
                )
                continue
            left, sigma, right = torch.linalg.svd(self.V @ self.U)
            rank, chosen = edit["rank"], _edges(edit, A)[0][:, :1]
            truncated = (left[..., :rank] * sigma[:, None, :rank]) @ right[:, :rank]
            self.V = torch.where(chosen, truncated @ torch.linalg.pinv(self.U), self.V)
            v = self.x @ self.V + self.b_V[:, None]
        self.v, sent = v, v[:, None] + extra
        for edit in self.patches("v"):
            sent = torch.where(_edges(edit, A)[0][..., None], edit["source"].v[:, None] + extra, sent)
        self.sent = sent
        z = torch.einsum("hij,hijk->hik", A, sent)
        self.unedited_z = z
        for edit in self.each("heads", "routing", "z", "patch"):
            if edit["kind"] == "patch":
                z = torch.where(_edges(edit, A)[0], edit["source"].z, z) if edit["site"] == "z" else z
                continue
            if edit["kind"] == "z":
                z = torch.where(_edges(edit, A)[0], edit["function"](z), z)
                continue
            if edit["kind"] == "heads":
                mean = edit.get("mean", torch.zeros(1, 1))
                z = torch.where(_edges(edit, A)[0], mean[:, :n] if mean.ndim == 3 else mean[:, None], z)
                self.V = self.V * ~_edges(edit, A)[0][:, :1]
                continue
            W, b = edit["gate"]
            self.omega = torch.tanh(descriptor @ W.double().T + b).view(n, n, heads, -1) * off_diagonal
            z = z + edit["strength"] * torch.einsum("rij,ijrs,sijk->rik", A, self.omega, sent)
        self.A, self.z = A, z
        return z.transpose(0, 1)

    def dense(self):
        return DenseLayer(
            self.A,
            self.x,
            self.V,
            self.U,
            self.b_V,
            self.output,
            mask=self.mask,
            ends=self.ends,
            unedited_V=self.unedited_V,
        )


def of_layer(edits, number):
    """A patch's `source` is another run's layers."""
    mine = [edit for edit in edits if number in edit.get("layers", [number])]
    return [edit | {"source": edit["source"][number]} if "source" in edit else edit for edit in mine]


def edited_run(model, ids, edits):
    """The logits, and each layer's attention, z and weights."""
    model = in_float64(model)
    model.set_attn_implementation("dense_edits")
    names = {module: name for name, module in model.named_modules()}
    layers, ends = [], follow_norms(model)
    for number, (value, columns, out) in enumerate(projections(model)):
        mine = of_layer(edits, number)
        layer = EditedLayer(mine, *head_weights(value, columns, out, model.config.num_attention_heads))
        value.register_forward_hook(lambda m, args, _, layer=layer: setattr(layer, "x", args[0][0]))
        out.register_forward_hook(lambda m, _, result, layer=layer: layer.steered(result))
        out.register_forward_hook(lambda m, _, result, layer=layer: setattr(layer, "output", result[0]))
        attention = model.get_submodule(names[value].rpartition(".")[0])
        block = model.get_submodule(names[value].partition(f".{number}.")[0])[number]
        attention.dense_attention = layer
        for module, kind in ((block, "residual"), (attention, "attention_input")):
            module.register_forward_pre_hook(
                lambda m, a, k, at=(layer, kind): at[0].scale(at[1], a, k), with_kwargs=True
            )
        layers.append(layer)
    logits = model(
        torch.tensor([ids]) if isinstance(ids, list) else ids[None].double(), use_cache=False
    ).logits
    for layer, (value, _, _) in zip(layers, projections(model), strict=True):
        layer.ends = ends(value)
    return logits[0], layers


def assert_close(actual, expected, rtol=1e-4):
    """Relative to the largest entry, since logits pass through zero."""
    expected = torch.as_tensor(expected).detach().double()
    torch.testing.assert_close(
        actual.detach().double(), expected, rtol=0, atol=rtol * float(expected.abs().max())
    )
