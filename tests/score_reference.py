"""A score's parts for one input, in float64, from the model's own modules. It shares no code with headwalk.

Each norm is swapped for the affine map that it is at the real state. A part's q is then the model's q of that part
alone, less its q of nothing.
"""

import copy
from contextlib import ExitStack

import torch
from path_reference import Split


def _held(module, state):
    """A hook that makes a norm divide by what it does for `state`."""
    centres = isinstance(module, torch.nn.LayerNorm)
    eps = getattr(module, "eps", None) or module.variance_epsilon
    gain = 1 + module.weight if "Gemma" in type(module).__name__ else module.weight

    def centred(x):
        return x - x.mean(-1, keepdim=True) if centres else x

    scale = (centred(state).square().mean(-1, keepdim=True) + eps).sqrt()
    return lambda _, args, __: centred(args[0]) / scale * gain + (module.bias if centres else 0)


class Scores:
    """`parts` has each sender's output before the layer, by name. `stream` is what the layer is given."""

    def __init__(self, model, ids, layer):
        self.split, self.layer = Split(model), layer
        run = self.split.run(ids)
        self.parts = {name: run.senders[name] for name in run.reads[f"{layer}.0 q"]}
        self.stream = run.inputs[f"{layer}.0 q"]
        self.streams = [run.inputs[f"{earlier}.0 q"] for earlier in range(layer + 1)]
        self.mlp_inputs = [run.inputs[f"mlp {earlier}"] for earlier in range(layer)]
        self.arguments = self.split.entering(ids)[1][layer]
        self.split.model.set_attn_implementation("caught")
        part = self.split.parts[layer]
        self.norms = [part.norm, *(getattr(part.attention, name, None) for name in ("q_norm", "k_norm"))]
        self.norms = [norm for norm in self.norms if norm is not None]

    def _q_and_k(self, state, head):
        q, k, _, options = self.split._seen(self.split.parts[self.layer], state, self.arguments)
        scale = options.get("scaling") or q.shape[2] ** -0.5
        return torch.stack([q[head] * scale, k[head * len(k) // len(q)]])

    def _position_bias(self, head):
        return None

    def table(self, head, parts=None):
        """The names, and `[query, key, query part, key part]`. What `parts` leave of the stream is biases."""
        parts, states = parts or self.parts, {}
        with ExitStack() as hooks:
            for norm in self.norms:
                hooks.enter_context(
                    norm.register_forward_pre_hook(lambda m, args: states.update({m: args[0]}))
                )
            self._q_and_k(self.stream, head)
        with ExitStack() as hooks:
            for norm in self.norms:
                hooks.enter_context(norm.register_forward_hook(_held(norm, states[norm])))
            nothing = self._q_and_k(torch.zeros_like(self.stream), head)
            found = [self._q_and_k(part, head) - nothing for part in parts.values()]
            found.append(self._q_and_k(self.stream - sum(parts.values()), head))
        q, k = torch.stack(found, 2)
        names, table = [*parts, "bias"], torch.einsum("ipe,jre->ijpr", q, k)
        if (bias := self._position_bias(head)) is not None:
            names.append("position bias")
            table = torch.nn.functional.pad(table, (0, 1, 0, 1))
            table[:, :, -1, -1] = bias
        return names, table


class BloomScores(Scores):
    """BLOOM's attention function cannot be swapped, so its senders are read by hooks."""

    def __init__(self, model, ids, layer):
        model, given, made = copy.deepcopy(model).double().requires_grad_(False), {}, {}
        for module in model.modules():
            module.register_forward_pre_hook(lambda m, args: given.update({m: args and args[0]}))
            module.register_forward_hook(lambda m, _, output: made.update({m: output}))
        model(torch.tensor([ids]))
        blocks, self.heads = model.transformer.h, model.config.n_head
        self.parts = {"embed": given[blocks[0]][0]}
        for number, block in enumerate(blocks[:layer]):
            dense = block.self_attention.dense
            pieces = zip(given[dense][0].chunk(self.heads, 1), dense.weight.chunk(self.heads, 1), strict=True)
            self.parts |= {f"{number}.{head}": z @ weight.T for head, (z, weight) in enumerate(pieces)}
            self.parts[f"mlp {number}"] = made[block.mlp.dense_4h_to_h][0]
        self.block = blocks[layer]
        self.stream, self.norms = given[self.block][0], [self.block.input_layernorm]

    def _q_and_k(self, state, head):
        fused = self.block.self_attention.query_key_value(self.block.input_layernorm(state))
        q, k, _ = fused.view(len(state), self.heads, 3, -1)[:, head].unbind(1)
        return torch.stack([q * q.shape[1] ** -0.5, k])

    def _position_bias(self, head):
        return 2.0 ** (-8 * (head + 1) / self.heads) * torch.arange(len(self.stream))


def scores_of(model, ids, layer):
    return (BloomScores if model.config.model_type == "bloom" else Scores)(model, ids, layer)
