"""Random attention calls with no model behind them, and their statistics by both routes."""

import reference
import torch
from measuring import streamed
from torch.utils._python_dispatch import TorchDispatchMode

from headwalk.record import Attention, AttentionCall, Tokens, Visibility
from headwalk.transport.ov import OVWeights


def random_call(
    lengths=(21, 9), heads=4, groups=2, size=8, width=12, dtype=torch.float32, before=None, after=0,
    softcap=None, sinks=False, temperature=None, left=False, seed=0, device="cpu",
):  # fmt: skip
    """A call, and a dense float64 layer for each of its inputs. Padding holds NaN."""
    torch.manual_seed(seed)
    batch, n = len(lengths), max(lengths)
    real = torch.arange(n) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if left else real
    q, k = (torch.randn(batch, n, h, size).mul(1.5).to(dtype).transpose(1, 2) for h in (heads, groups))
    x, W_V, W_O = torch.randn(batch, n, width), torch.randn(groups, width, 3), torch.randn(heads, 3, width)
    sink_logits = torch.randn(heads) + 2 if sinks else None
    group = torch.arange(heads) // (heads // groups)
    dense = []
    for row, own in enumerate(real):
        scores = q[row][:, own].double() @ k[row, group][:, own].double().mT / size**0.5
        scores = (scores if softcap is None else softcap * torch.tanh(scores / softcap)) / (temperature or 1)
        ahead = torch.arange(len(scores[0])) - torch.arange(len(scores[0]))[:, None]
        hidden = (ahead > (n if after is None else after)) | (-ahead > (n if before is None else before))
        extra = (
            (sink_logits if sinks else torch.full((heads,), -torch.inf))
            .view(-1, 1, 1)
            .expand(-1, len(ahead), 1)
        )
        A = torch.cat([scores.masked_fill(hidden, -torch.inf), extra], -1).softmax(-1)[..., :-1]
        dense.append(
            reference.DenseLayer(A, x[row, own].double(), W_V[group].double(), W_O.double(), None, None)
        )
    q, k = (t.masked_fill(~real[:, None, :, None], torch.nan).to(device) for t in (q, k))
    attention = Attention(
        Visibility(real, real, before, after), q, k, size**-0.5, softcap,
        sink_logits=sink_logits.to(device) if sinks else None,
        row_scale=torch.full((batch, heads, n), 1 / temperature, device=device) if temperature else None,
    )  # fmt: skip
    weights = OVWeights(*(t.to(device) for t in (W_V, torch.zeros(groups, 3), W_O, torch.zeros(width))))
    return AttentionCall(
        attention, Tokens(real, n, n), (x[:, None] @ W_V).to(device), x.to(device), weights=weights
    ), dense


def assert_backend_matches(backend, expected_to_run, **options):
    (first, dense_first), (second, dense_second) = (random_call(seed=seed, **options) for seed in (0, 1))
    values, ran = streamed([first, second], backend)
    assert ran == {expected_to_run}
    for row, layers in enumerate(zip(dense_second, dense_first, strict=True)):
        for key, expected in reference.layer_statistics(*layers).items():
            torch.testing.assert_close(
                values[key][row].cpu(),
                torch.tensor(expected),
                rtol=1e-4,
                atol=1e-6,
                msg=lambda text, key=key: f"{key}: {text}",
            )


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.layout == torch.strided:
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result
