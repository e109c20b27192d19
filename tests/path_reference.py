"""One input in float64, with a separate input for every receiver. It shares no code with headwalk.

Each head's q, k and v come from a call of the model's own attention module on that receiver's input alone.
"""

import copy
from typing import NamedTuple

import torch
import transformers as tf


class _Caught(Exception):
    pass


def _catch(module, q, k, v, mask, **options):
    raise _Caught(q[0], k[0], v[0], options)


tf.AttentionInterface.register("caught", _catch)


class Parts(NamedTuple):
    norm: object
    attention: object
    output: object
    mlp: object
    post_norm: object = None
    is_parallel: bool = False


def _parts(model):
    """The blocks, what each is made of, and the final norm."""
    kind = model.config.model_type
    if kind == "gpt2":
        blocks = model.transformer.h
        parts = [Parts(b.ln_1, b.attn, b.attn.c_proj, torch.nn.Sequential(b.ln_2, b.mlp)) for b in blocks]
        return blocks, parts, model.transformer.ln_f
    inner = model.base_model
    parts = []
    for b in inner.layers:
        if kind == "gemma2":
            mlp = torch.nn.Sequential(b.pre_feedforward_layernorm, b.mlp, b.post_feedforward_layernorm)
            parts.append(
                Parts(b.input_layernorm, b.self_attn, b.self_attn.o_proj, mlp, b.post_attention_layernorm)
            )
        elif kind == "gpt_neox":
            mlp = torch.nn.Sequential(b.post_attention_layernorm, b.mlp)
            parts.append(
                Parts(b.input_layernorm, b.attention, b.attention.dense, mlp, None, b.use_parallel_residual)
            )
        else:
            mlp = torch.nn.Sequential(b.post_attention_layernorm, b.mlp)
            parts.append(Parts(b.input_layernorm, b.self_attn, b.self_attn.o_proj, mlp))
    return inner.layers, parts, inner.final_layer_norm if kind == "gpt_neox" else inner.norm


class Run(NamedTuple):
    logits: torch.Tensor
    # By name: each sender's output, and the input that each receiver got. Both are `[token, d]`.
    senders: dict
    inputs: dict
    # By receiver, the senders that it reads.
    reads: dict


class Split:
    """GPT-2, NeoX, Llama, Mistral, Qwen and Gemma 2."""

    def __init__(self, model):
        self.model = copy.deepcopy(model).double().requires_grad_(False)
        self.blocks, self.parts, self.final_norm = _parts(self.model)

    def entering(self, ids):
        """The embedding, and the arguments that each attention module gets beside its state."""
        states, arguments = [], []
        hooks = [
            self.blocks[0].register_forward_pre_hook(lambda m, args: states.append(args[0][0])),
            *(
                part.attention.register_forward_pre_hook(
                    lambda m, a, named: arguments.append(named), with_kwargs=True
                )
                for part in self.parts
            ),
        ]
        self.model.set_attn_implementation("eager")
        self.model(torch.tensor([ids]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return states[0], [{n: v for n, v in named.items() if n != "hidden_states"} for named in arguments]

    def run(self, ids, source=None, is_patched=lambda sender, receiver: False, embedding=None):
        """`source` is a `Run`. With an `embedding` that requires grad, each of `inputs` has a gradient of its own."""
        embedded, arguments = self.entering(ids)
        self.model.set_attn_implementation("caught")
        senders, inputs, reads = {"embed": embedded if embedding is None else embedding}, {}, {}
        # What the blocks add that is the same in every run: their output biases.
        constant = 0

        def read(receiver, among, constant):
            reads[receiver] = list(among)
            outputs = [(source.senders if is_patched(s, receiver) else senders)[s] for s in among]
            inputs[receiver] = (sum(outputs) + constant).clone()
            return inputs[receiver]

        for layer, (part, named) in enumerate(zip(self.parts, arguments, strict=True)):
            before, earlier_constant = list(senders), constant
            heads = self.model.config.num_attention_heads
            z = []
            for head in range(heads):
                seen = [
                    self._seen(part, read(f"{layer}.{head} {site}", before, constant), named)
                    for site in ("q", "k", "v")
                ]
                q, k, v = (own[n][head * len(own[n]) // heads] for n, own in enumerate(seen))
                z.append(_attend(q, k, v, named["attention_mask"], seen[0][3]))
            z = torch.stack(z, 1)
            bias = part.output(torch.zeros_like(z).flatten(1))
            outputs = [
                part.output((z * (torch.arange(heads) == h)[:, None]).flatten(1)) - bias for h in range(heads)
            ]
            if part.post_norm is not None:
                scale = (sum(outputs).square().mean(-1, keepdim=True) + part.post_norm.eps).rsqrt()
                outputs = [output * scale * (1 + part.post_norm.weight) for output in outputs]
            senders |= {f"{layer}.{head}": output for head, output in enumerate(outputs)}
            constant = constant + bias
            given = (before, earlier_constant) if part.is_parallel else (list(senders), constant)
            senders[f"mlp {layer}"] = part.mlp(read(f"mlp {layer}", *given)[None])[0]
        logits = self.model.get_output_embeddings()(self.final_norm(read("logits", list(senders), constant)))
        if cap := getattr(self.model.config, "final_logit_softcapping", None):
            logits = cap * (logits / cap).tanh()
        return Run(logits, senders, inputs, reads)

    @staticmethod
    def _seen(part, state, named):
        try:
            part.attention(part.norm(state[None]), **named)
        except _Caught as caught:
            return caught.args
        raise AssertionError("The attention function did not run.")

    def paths(self, ids):
        return [(sender, receiver) for receiver, among in self.run(ids).reads.items() for sender in among]

    def keeping(self, ids, source_ids, kept):
        kept = set(kept)
        return self.run(ids, self.run(source_ids), lambda *path: path not in kept).logits

    def patching(self, ids, source_ids, path):
        return self.run(ids, self.run(source_ids), lambda *own: own == tuple(path)).logits

    def estimates(self, ids, source_ids, metric, steps=None):
        """By path. `metric` takes the logits. Without `steps` the gradient is at the input."""
        own, source = self.run(ids), self.run(source_ids)
        shares = [1.0] if steps is None else [step / steps for step in range(steps)]
        gradients = dict.fromkeys(own.inputs, 0)
        for share in shares:
            embedding = torch.lerp(source.senders["embed"], own.senders["embed"], share).requires_grad_()
            run = self.run(ids, embedding=embedding)
            found = torch.autograd.grad(metric(run.logits), list(run.inputs.values()))
            gradients = {
                name: total + new / len(shares)
                for (name, total), new in zip(gradients.items(), found, strict=True)
            }
        return {
            (sender, receiver): float(
                ((source.senders[sender] - own.senders[sender]) * gradients[receiver]).sum()
            )
            for receiver, among in own.reads.items()
            for sender in among
        }


def _attend(q, k, v, mask, options):
    scores = q @ k.T * (options.get("scaling") or q.shape[1] ** -0.5)
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    return (scores + mask[0, 0, :, : len(k)]).softmax(-1) @ v
