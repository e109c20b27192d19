import pytest
import safetensors.torch
import torch
from edit_cases import INPUTS, random_routing
from edit_reference import assert_close, edited_run
from folders import FIXTURES
from models import HOSTS, in_host, logits_of, padded, tiny

import headwalk as hw
from headwalk.engine import tiles

IDS = torch.tensor(INPUTS[:1])
FIXTURE = FIXTURES / "routing-v1.safetensors"


@pytest.mark.parametrize("host", ["transformers", "bridge"])
def test_it_trains_from_zero_with_the_base_frozen(host):
    model = in_host(tiny("llama").requires_grad_(False), host)
    routing, batch = hw.CrossHeadRouting(model), padded(INPUTS, "left")
    optimiser, losses = torch.optim.Adam(routing.parameters(), 0.01), []
    for _ in range(8):
        with hw.intervene(model, routing):
            loss = logits_of(model, batch)[:, -1].log_softmax(-1)[:, 7].neg().mean()
        optimiser.zero_grad()
        loss.backward()
        assert all(p.grad.isfinite().all() and p.grad.any() for p in routing.parameters())
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 1
    assert len(list(routing.parameters())) == 4


def test_gradcheck_across_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "MAX_CPU_TILE_ROWS", 2)
    model = tiny("gpt2", n_embd=6, n_head=2).double()
    routing, _ = random_routing(model)

    def run(embeddings, *parameters):
        with hw.intervene(model, routing):
            return model(inputs_embeds=embeddings).logits[..., :3]

    embeddings = torch.randn(1, 5, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(run, (embeddings, *routing.parameters()), fast_mode=True)


def test_backward_keeps_nothing_pairwise():
    model, length, shapes = tiny("llama"), 53, []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t),
        hw.intervene(model, random_routing(model)[0]),
    ):
        model(torch.randint(3, 50, (1, length)))
    assert shapes and not any(list(shape).count(length) > 1 for shape in shapes)


@pytest.mark.parametrize("host", HOSTS)
def test_later_tokens_leak_nothing(host):
    model = in_host(tiny("llama"), host)
    with hw.intervene(model, random_routing(model)[0]):
        logits = [logits_of(model, padded([INPUTS[0][:6] + tail])) for tail in ([5, 6, 7], [30, 31, 32])]
    assert torch.equal(logits[0][:, :6], logits[1][:, :6])
    assert not torch.allclose(logits[0][:, 6], logits[1][:, 6])


def test_two_edges_that_plain_attention_cannot_tell_apart():
    """Under uniform attention, values (1, 1), (0, 0) and values (1, 0), (0, 1) have the same mean."""
    model = tiny("gpt2", n_embd=2, n_head=2, n_layer=1).requires_grad_(False)
    block = model.transformer.h[0]
    block.ln_1 = torch.nn.Identity()
    model.transformer.wpe.weight.zero_()
    block.attn.c_attn.weight.copy_(torch.cat([torch.zeros(2, 4), torch.eye(2)], 1))
    block.attn.c_attn.bias.zero_()
    states = torch.tensor([[[1.0, 1], [0, 0], [0, 0]], [[1, 0], [0, 1], [0, 0]]])
    seen = []
    block.attn.register_forward_hook(lambda m, args, output: seen.append(output[0][:, -1]))

    def differs(*edits):
        with hw.intervene(model, *edits):
            model(inputs_embeds=states)
        return not torch.allclose(*seen[-1])

    routing = hw.CrossHeadRouting(model).requires_grad_(False)
    assert not differs(routing)
    assert not differs(hw.RouteHeads(torch.ones(2, 2)))
    # Head 0 takes head 1's value on the edges where its own is large.
    routing.gates["0"].weight[1, -2] = 3.0
    assert differs(routing)


def test_routes_and_transports_match_the_reference():
    model = tiny("llama")
    routing, specs = random_routing(model)
    dense = edited_run(model, INPUTS[0], specs)[1][1]
    weight = dense.A.permute(1, 2, 0)[..., None]
    mean = (weight * dense.omega).sum(1, keepdim=True)
    report = routing.routes(model, INPUTS, per_input=True, progress=False)
    assert report["mean_route"].dims == ("layer", "receiver", "source")
    assert_close(torch.tensor(report.per_input("mean_route")[0, 1].values), mean.mean((0, 1)))
    assert_close(
        torch.tensor(report.per_input("edge_specific")[0, 1].values),
        (weight * (dense.omega - mean) ** 2).sum(1).mean(0),
    )
    with hw.intervene(model, routing), hw.capture(model) as run:
        model(IDS)
    layer = run[1]
    assert_close(layer.route(7, 2), dense.omega[7, 2])
    assert_close(layer.output()[0], dense.output)
    assert_close(
        4 * sum(layer.walk()[0, 7, j] * layer.x[0, j] @ layer.transport(7, j).AB for j in range(8)),
        dense.output[7],
    )
    with pytest.raises(hw.NotApplicableError, match="learned routing"), hw.intervene(model, routing):
        hw.profile(model, INPUTS, stats=[hw.Transport()], progress=False)


def test_saved_weights_come_back_and_fit_only_their_model(tmp_path):
    model, path = tiny("llama"), tmp_path / "routes.safetensors"
    routing, _ = random_routing(model)
    routing.save(path)
    for source in (path, FIXTURE):
        loaded = hw.CrossHeadRouting.load(source, model)
        torch.testing.assert_close(loaded.state_dict(), routing.state_dict())
        assert loaded.strength == 0.7
    for other in (tiny("gpt2"), tiny("llama", seed=1), tiny("llama", num_hidden_layers=3)):
        with pytest.raises(hw.InputError, match="another model"):
            hw.CrossHeadRouting.load(path, other)
        with pytest.raises(hw.InputError, match="another model"):
            hw.intervene(other, routing)
    assert hw.CrossHeadRouting.load(path, tiny("llama", seed=1), strict=False).layers == (0, 1)


def test_bad_files_are_named(tmp_path):
    path, whole = tmp_path / "routes.safetensors", FIXTURE.read_bytes()
    for content, message in [
        (whole[:-9], "damaged"),
        (whole.replace(b'"version":"1"', b'"version":"9"'), "newer"),
        (safetensors.torch.save({"a": torch.ones(1)}), "not a headwalk routing"),
    ]:
        path.write_bytes(content)
        with pytest.raises(hw.HeadwalkError, match=message):
            hw.CrossHeadRouting.load(path, tiny("llama"))
