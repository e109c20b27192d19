"""Every public feature gives the CPU's numbers on a second device. This folder needs a process of its own."""

import copy
import functools
import inspect
import re
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from circuit_reference import SITES
from devices import fake_device
from edit_cases import CASES, random_routing
from graph_models import Net, random_graphs
from hetero_models import hetero_graph, network
from hosts.pyg.test_graph_models import Adapted, Graphormer
from matplotlib.figure import Figure
from models import TEMPLATE, bridge, packed, padded, tiny, tiny_tokenizer, token_lists, words
from nnsight import NNsight
from torch.utils._pytree import tree_leaves, tree_map_only

import headwalk as hw
from headwalk.engine import reversibility

QUIET = {"progress": False}
INPUTS = token_lists(12, 10, 11)
BATCH, PACKED = padded(INPUTS, "left"), packed([INPUTS])[0]
SOURCES = padded(token_lists(12, 10, 11, seed=1))
GRAPHS = random_graphs(6, 8)
IMAGES = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(0))
FAMILIES = ("llama", "gpt2", "bert", "gpt_oss", "bloom", "t5", "vit")
KINDS = ("gat", "gatv2", "transformer_edges", "gps", "own_dense", "own_sparse")
MODELS = {family: tiny(family) for family in FAMILIES} | {kind: Net(kind) for kind in KINDS}
MODELS["bridge"] = bridge(MODELS["llama"])
MODELS |= {"hetero": network("gatv2"), "graphormer": Graphormer(Adapted)}
TYPED = [hetero_graph(4, 7), hetero_graph(6, 3)]
FEATURES = {}


class AlreadyMoved(AlignDevicesHook):
    """What `device_map` puts on a block, less its moving of the weights."""

    def init_hook(self, module):
        return module


class Rig:
    """Where the models and the user's own tensors are."""

    def __init__(self, device, last_device=None):
        self.device, self.last_device = device, last_device

    def model(self, name):
        model = fake_device.move(copy.deepcopy(MODELS[name]), self.device)
        if self.last_device is not None:
            stack = [
                part for part in model.modules() if isinstance(part, torch.nn.ModuleList) and len(part) == 2
            ]
            last = fake_device.move(
                max(stack, key=lambda part: len(list(part.parameters())))[-1], self.last_device
            )
            if name == "bridge":
                # accelerate cannot wrap a bridge's block.
                last.register_forward_pre_hook(
                    lambda _, *call: Rig(self.last_device).put(call), with_kwargs=True
                )
                last.register_forward_hook(lambda _, args, output: self.put(output))
            else:
                add_hook_to_module(last, AlreadyMoved(self.last_device, io_same_device=True))
        return model

    def put(self, value):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), value)


def feature(*cases):
    def register(function):
        for case in cases or [()]:
            arguments = case if isinstance(case, tuple) else (case,)
            FEATURES[" ".join((function.__name__, *arguments))] = lambda rig, a=arguments: function(rig, *a)

    return register


class Own(hw.Statistic):
    def update(self, connection):
        is_odd = (connection.token_ids % 2 == 1) & connection.query_mask & connection.key_mask
        assert sum(tile.pattern.sum() + tile.key_positions.sum() for tile in connection.tiles()) > 0
        return {
            "odd": (connection.entropy() * is_odd[:, None]).sum(-1)
            + connection.key_positions.amax(-1)[:, None]
        }


def every_statistic():
    sampled = hw.Transport(prefix="sampled_", max_edges=30)
    uniform = hw.Transport(prefix="uniform_", edges="uniform", queries=slice(2, None))
    defaults = [hw.Sinks(threshold=[0.2, 0.4]), hw.Walk(), hw.Transport(), hw.Energy(), sampled, uniform]
    spans = {"own": hw.each([0, 1, [2, 3]]), "some": hw.matching(INPUTS[0][3]) | 9, "rest": slice(1, None)}
    spans["near"] = hw.recent(3) | 0
    defaults += [
        hw.AttentionTo(spans),
        hw.AttentionTo(spans, per_query=True, prefix="row_", queries=slice(-2, None)),
    ]
    defaults += [
        hw.HeadWrites(),
        hw.Received(),
        hw.MaxLogit(),
        hw.Energy(keys=slice(1, None), prefix="rest_"),
        hw.Distance(keys=~hw.each([1, 2, 3])),
        hw.Coverage([3, 6], sinks=1),
    ]
    return [*defaults, hw.Contribution(), hw.Norms(), hw.HeadRoles(), hw.Bounds(), hw.Laplacian(), Own()]


@feature()
def roles(rig):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    talk = [{"role": "user", "content": words(INPUTS[0])}, {"role": "assistant", "content": "w7 w8"}]
    stat = hw.AttentionTo({"question": hw.role("user", -1)}, queries=hw.role("assistant"))
    return hw.profile(rig.model("llama"), [talk], tokenizer=tokenizer, stats=stat, **QUIET)


@feature("llama", "bert", "gpt_oss", "bloom", "bridge")
def statistics(rig, name):
    report = hw.profile(rig.model(name), INPUTS, stats=every_statistic(), per_input=True, examples=2, **QUIET)
    best = [
        report.top_tokens(key, (1, 2))[["input", "position", "score"]].values
        for key in ("entropy", "sink_score")
    ]
    return report, hw.series({0: report}), best


@feature()
def monitoring(rig):
    """Trainer would move the model, so this takes the callback through one step of its own."""

    class Steps:
        callback_handler, logs = None, []

        def log(self, logs):
            self.logs.append(list(logs.values()))

        def run(self, model, monitor):
            state, control = SimpleNamespace(global_step=0), SimpleNamespace(should_log=False)
            monitor.on_step_begin(None, state, control, model=model)
            model(**rig.put(BATCH))
            monitor.on_step_end(None, state, control)
            return self.logs

    with torch.enable_grad():
        return Steps().run(rig.model("llama"), hw.TrainingMonitor(1))


@feature()
def a_long_bidirectional_input(rig):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reversibility, "MAX_DIRECT_TOKENS", 4)
        return hw.profile(rig.model("bert"), INPUTS[:1], stats=hw.Laplacian(), **QUIET)


@feature()
def kinds_of_input(rig):
    model, talk, tokenizer = (
        rig.model("gpt2"),
        [{"role": "w4", "content": words(INPUTS[0])}],
        tiny_tokenizer(),
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    inputs = [words(INPUTS[0]), talk, np.array(INPUTS[1]), BATCH, rig.put(BATCH), rig.put(PACKED)]
    labelled = {**padded_on_cpu(INPUTS), "labels": padded_on_cpu(INPUTS)["input_ids"]}
    return (
        hw.profile(model, inputs, tokenizer=tokenizer, **QUIET),
        hw.profile(rig.model("vit"), IMAGES, **QUIET),
        hw.profile(rig.model("t5"), labelled, **QUIET),
    )


def padded_on_cpu(inputs):
    with torch.device("cpu"):
        return {name: part for name, part in padded(inputs).items() if name != "position_ids"}


@feature()
def watching_packed_rows_and_decoding(rig):
    model = rig.model("llama")
    with (
        hw.watch(model, per_input=True) as probe,
        hw.intervene(model, hw.AblateSink("sink"), hw.Knockout(None, 2), hw.Knockout(None, ~hw.recent(6))),
    ):
        model(**rig.put(PACKED))
        prompt = rig.put(padded_on_cpu([ids[:10] for ids in INPUTS]))
        tokens = model.generate(**prompt, max_new_tokens=3, do_sample=False, eos_token_id=7)
    return probe.report(), tokens


@feature()
def attaching(rig):
    class Halved(hw.Edit):
        def values(self, values, tile):
            return values / (2 + tile.key_positions[:, None, :, None])

    model = rig.model("llama")
    hw.attach(model, Halved(heads=[1]), stats=hw.Sinks())
    logits, report = model(**rig.put(BATCH)).logits, hw.attached(model)[0].report()
    hw.detach(model)
    return report, logits[:, -1]


@feature()
def tracing(rig):
    model = NNsight(rig.model("llama"))
    with hw.watch(model) as probe, hw.intervene(model, hw.AblateSink()), model.trace(**rig.put(BATCH)):
        logits = model.output.logits.save()
    return probe.report(), logits[:, -1]


@feature()
def resuming_and_results(rig):
    model = rig.model("llama")
    with tempfile.TemporaryDirectory() as folder:
        first, again = (
            hw.profile(model, INPUTS, checkpoint=f"{folder}/kept", per_input=True, **QUIET) for _ in range(2)
        )
        first.merge(again, allow_shared_inputs=True).save(f"{folder}/report.json")
        merged = hw.Report.load(f"{folder}/report.json")
    assert isinstance(hw.Result(merged.data).to_frame().size, int)
    return merged, merged.by_size("entropy", 2)["mean"].values, merged.interval("entropy").values


@feature("llama", "bridge")
def edits(rig, name):
    model, results = rig.model(name), []
    mask = rig.put(BATCH["position_ids"] == 2)
    more = [hw.AblateSink("random"), hw.AblateSink(mask), hw.AblateHeads([1], mode="mean", reference=INPUTS)]
    more += [
        hw.AblateHeads([1], mode="position_mean", reference=INPUTS),
        hw.Steer(rig.put(torch.linspace(-1, 1, 32)), queries=hw.each([[1, 2]] * len(INPUTS)).last),
        hw.Steer(torch.linspace(-1, 1, 6 * len(INPUTS), device="cpu").view(-1, 1, 1, 6), heads=[2]),
    ]
    for chosen in [*(edits for edits, _ in CASES.values()), *([edit] for edit in more)]:
        with torch.no_grad(), hw.intervene(model, *chosen), hw.watch(model, layers=-1) as probe:
            batch = rig.put(BATCH)
            output = model(batch.pop("input_ids"), **batch)
        results += [getattr(output, "logits", output)[:, -1], probe.report()]
    return results


@feature("llama", "gpt2")
def kept_paths(rig, name):
    model, batch = rig.model(name), rig.put(BATCH)
    paths = [("embed", "1.1 q"), ("0.2", "1.1 k"), ("mlp 0", "1.3 v"), ("1.1", "mlp 1"), ("mlp 1", "logits")]
    with torch.no_grad(), hw.capture(model) as source:
        model(**batch | {"input_ids": batch["input_ids"].flip(1).clamp(min=3)})
    with torch.no_grad(), hw.intervene(model, hw.KeepOnly(paths, source)):
        return [model(**batch).logits[:, -1]]


@feature("gpt2", "bert")
def connections(rig, name):
    model = rig.model(name)
    with torch.no_grad(), hw.capture(model) as run:
        model(**rig.put(padded_on_cpu(INPUTS)))
    layer = run[1]
    plain = [getattr(layer, method)() for method in ("pattern", "walk", "head_outputs", "output", "energy")]
    plain += [layer.entropy(), layer.contributions(), layer.mixing_weights(4, 2), layer.transport(4, 2).AB]
    plain += [
        layer.ov[0].AB,
        layer.qk[0].AB,
        layer.q,
        layer.k,
        layer.v,
        layer.x,
        run.rollout(on="contributions"),
    ]
    plain += [layer.generator.T(layer.x), layer.propagator.symmetric.eigenvalues(1)]
    graph = layer.to_networkx(top_k=2)
    assert "<html" in run.explore().to_html()
    return plain, [weight for *_, weight in graph.edges(data="weight")], layer.to_circuitsvis()["attention"]


@feature()
def routing_and_gradients(rig):
    model = rig.model("llama")
    with torch.device("cpu"):
        made = random_routing(MODELS["llama"])[0]
    routing = hw.CrossHeadRouting(model)
    routing.load_state_dict(made.state_dict())
    with hw.intervene(model, routing), hw.capture(model, grad=True) as run:
        loss = model(**rig.put(BATCH)).logits[:, -1].square().mean()
    results = [loss, run[1].route(4, 3), routing.routes(model, INPUTS, **QUIET)]
    if rig.last_device is None:
        with hw.capture(model, grad=True) as run:
            model(**rig.put(BATCH))
        (loss + run[1].entropy().mean() + run[1].energy().mean()).backward()
        gradients = routing.gates["0"].weight.grad, model.model.layers[0].self_attn.q_proj.weight.grad
        results.append(torch.cat([gradient.flatten() for gradient in gradients]))
    with tempfile.TemporaryDirectory() as folder:
        routing.save(f"{folder}/routing")
        assert repr(hw.CrossHeadRouting.load(f"{folder}/routing", model)).endswith(repr(routing)[-20:])
    return results


@feature()
def experiments(rig):
    model = rig.model("llama")

    def metric(logits, batch):
        return logits[:, 3].gather(1, batch["input_ids"][:, 4:5])[:, 0]

    return (
        hw.sink_ablation(model, INPUTS, **QUIET),
        hw.sink_ablation(model, INPUTS, metric=metric, modes="drop", target="first", **QUIET),
        hw.norm_sweep(model, INPUTS, factors=[4], **QUIET),
        hw.compare(model, hw.LowRankOV(2), INPUTS, **QUIET),
        hw.compare(model, MODELS["gpt2"], INPUTS, **QUIET),
        hw.length_sweep(model, INPUTS, lengths=[5, 10], **QUIET),
        hw.sink_tokens(model, INPUTS, **QUIET)["head_share"].to_numpy(),
        hw.massive_activations(model, INPUTS, min_size=0, min_ratio=5, **QUIET)["value"].to_numpy(),
    )


@feature()
def sets_of_sinks(rig):
    model, images = rig.model("vit"), rig.put(IMAGES)
    sinks = hw.find_sinks(model, images, by="norm", ratio=1.05, among="image", **QUIET)
    figure = hw.overlay(model, images, rig.put(IMAGES[0, 0, 0, :10]), ax=Figure().add_subplot())
    return (
        sinks.table[["position", "ratio", "attention"]].to_numpy(float),
        hw.sink_ablation(model, images, target=sinks, modes="drop", **QUIET),
        [np.asarray(image.get_array()) for image in figure.axes[0].images],
    )


@feature("llama", "bridge")
def patches(rig, name):
    model, results = rig.model(name), []

    def run(batch):
        batch = rig.put(batch)
        output = model(batch.pop("input_ids"), **batch)
        return getattr(output, "logits", output)[:, -1]

    with torch.no_grad():
        with hw.capture(model) as source:
            run(SOURCES)
        for where in ({"heads": [1]}, {"queries": [2, -1]}):
            with hw.intervene(model, [hw.Patch(source, site, **where) for site in SITES[1:]]):
                results.append(run(BATCH))
        with hw.intervene(model, hw.Patch(source.to("cpu"), heads=[0])):
            results.append(run(BATCH))
    return results


@feature()
def evaluating(rig):
    edits = {
        "patch": hw.Patch(heads=[(1, 2)]),
        "mean": [hw.AblateHeads([0], mode="mean", reference=INPUTS), hw.Temperature(2.0)],
    }
    result = hw.evaluate(rig.model("llama"), INPUTS, edits, sources=[ids[::-1] for ids in INPUTS], **QUIET)
    return [result.against("patch")["effect"].values, result.share(above="mean")["share"].to_numpy()]


@feature()
def metrics(rig):
    edits = {"head": hw.AblateHeads([(0, 1)], queries=-1)}
    built = ["kl", hw.prob_diff({7, 8}, [{9}, {10, 11}, {12}]), hw.log_prob([[7], [8, 9, 10], [11, 12]])]
    return [
        hw.evaluate(rig.model("llama"), INPUTS, edits, metric=own, **QUIET)["value"].values for own in built
    ]


@feature("llama", "gat")
def circuits(rig, name):
    model, inputs, sources, sites = rig.model(name), INPUTS, [ids[::-1] for ids in INPUTS], SITES
    options = {"metric": hw.logit_diff([7, 8, 9], 11), **QUIET}
    if name == "gat":
        inputs, sources, sites = GRAPHS[:1], [GRAPHS[0].clone()], SITES[:3]
        sources[0].x, options["metric"] = sources[0].x.flip(0), lambda nodes, batch: nodes[:, 0].sum()
    results = [hw.patch_heads(model, inputs, sources, heads=[(1, 2)], **options)["effect"].values]
    metric = options["metric"] if name == "gat" else "loss"
    ablate = functools.partial(
        hw.patch_heads, model, [*inputs, *sources], metric=metric, batch_size=1, **QUIET
    )
    results.append(ablate("mean", heads=[1], prune=[1], random_orders=1)["excess"].values)
    if rig.last_device is None:
        found = [hw.patch_heads(model, inputs, sources, sites=sites, method="gradient", **options)["effect"]]
        found.append(ablate("position_mean", method="gradient", verify=0)["effect"])
        for mode in ("drop", "renormalize"):
            edges = hw.edge_effects(model, inputs, mode=mode, top=3, spans={"a": 0}, verify=1, **options)
            found += [edges["span_effect"], edges.edges["effect"]]
        if name == "llama":
            paths = functools.partial(hw.patch_paths, model, inputs, sources, **options)
            integrated = paths(steps=2, verify=2, curve=[60], random_orders=1)
            found += [integrated[key] for key in ("path_effect", "exact", "kept")]
            found.append(paths(method="gradient", verify=0)["path_effect"])
        results.append(np.concatenate([np.ravel(part) for part in found]))
    return results


@feature()
def readouts(rig):
    model = rig.model("gpt2")
    with torch.no_grad(), hw.capture(model) as run:
        model(**rig.put(padded_on_cpu(INPUTS)))
    with tempfile.TemporaryDirectory() as folder:
        run.select(batch=[2, 0]).save(f"{folder}/run")
        loaded = hw.load_capture(f"{folder}/run", model)
    return (
        run.unembed(run[1].write(4, 2, head=1)),
        run.logit_attribution(7, 11, by_key=True).values,
        loaded.logit_attribution(7, 11).values,
        (run[0].ov[0] @ run[1].qk @ torch.ones(32, 2, device="cpu")).AB,
        hw.copying_scores(model).values,
    )


@feature("llama", "gpt2", "bloom")
def score_parts(rig, name):
    model = rig.model(name)
    with torch.no_grad(), hw.capture(model) as run:
        model(**rig.put(padded_on_cpu(INPUTS)))
    # An autoencoder need not be where the model is.
    features = SimpleNamespace(W_dec=torch.eye(32, device="cpu"), encode=lambda states: states)
    return (
        run.explain_score(1, 2, 4, 1, against="mean").values,
        run.explain_score(1, 2, 4, 1, features=features).values,
        run[1].qk(2).AB,
    )


@feature()
def graphon_fits(rig):
    model, scores = rig.model("bert"), rig.put(IMAGES[0])
    fit = hw.graphons(model, INPUTS, order="position", resolution=3, **QUIET)
    with torch.no_grad(), hw.intervene(model, hw.GraphonAttention(fit)):
        logits = model(**rig.put(BATCH)).logits[:, -1]
    spectral = hw.estimate_graphon(scores, order="spectral", resolution=3)
    return fit.kernel.values, fit.distances().values, logits, spectral.kernel.values, hw.cut_norm(scores[0])


@feature(*KINDS)
def graphs(rig, kind):
    """With `DenseAttention` and `EdgeAttention` in the last two."""
    model = rig.model(kind)
    stats = [
        hw.Sinks(),
        hw.Walk(),
        hw.Norms(),
        hw.Bounds(),
        hw.AttentionTo({"a": [0, 2]}),
        hw.Distance(),
        hw.Received(),
        hw.MaxLogit(),
    ]
    stats += [hw.HeadWrites(), hw.Transport(), hw.Energy(), hw.Laplacian()] * (kind != "transformer_edges")
    with hw.intervene(
        model, hw.Temperature(2.0), hw.AblateSink("sink", mode="renormalize"), hw.ScaleToken(1, 2.0)
    ):
        results = [hw.profile(model, GRAPHS, stats=stats, **QUIET)]
    results.append(hw.compare(model, hw.AblateSink(1), GRAPHS, **QUIET))
    if kind == "gatv2":
        metric = hw.set_metric(
            lambda outputs, labels: outputs.mean(),
            read=lambda output, batch: (output[batch.ptr[:-1]], batch["input_index"]),
            resamples=4,
        )
        paper = {"target": "mean_sink", "controls": ["degree", "second_sink"], "modes": "drop"}
        results.append(hw.sink_ablation(model, GRAPHS, metric=metric, **paper, **QUIET))
        results.append(hw.sink_tokens(model, GRAPHS, **QUIET)["head_share"].to_numpy())
    if kind != "own_dense":
        routes = hw.CrossHeadRouting(model).routes(model, GRAPHS, **QUIET)
        results += [routes, hw.route_asymmetry(routes["mean_route"], routes["mean_route"]).values]
    return results


@feature()
def node_types(rig):
    model, liked = rig.model("hetero"), hw.each([{"film": rig.put(g["film"].x[:, 0] > 0)} for g in TYPED])
    edits = hw.Knockout(None, liked), hw.ScaleToken("random", 2.0), hw.CrossHeadRouting(model)
    with hw.intervene(model, *edits):
        return hw.profile(model, TYPED, stats=[hw.Sinks(), hw.Walk(), hw.Norms()], **QUIET)


@feature()
def graph_token(rig):
    with hw.intervene(model := rig.model("graphormer"), hw.AblateSink("virtual")):
        return hw.profile(model, GRAPHS, stats=[hw.Sinks(), hw.Norms()], **QUIET)


def numbers(value):
    """Every array in a feature's result, on the CPU."""
    for leaf in tree_leaves(value):
        if isinstance(leaf, hw.Result):
            yield from (leaf[key].values for key in leaf)
        else:
            yield leaf.detach().cpu().numpy() if isinstance(leaf, torch.Tensor) else np.asarray(leaf)


@functools.cache
def on_the_cpu(name):
    return list(numbers(FEATURES[name](Rig("cpu"))))


@contextmanager
def without_float64():
    fake_device.HAS_FLOAT64 = False
    try:
        yield
    finally:
        fake_device.HAS_FLOAT64 = True


SETTINGS = {
    "one device": (Rig("gpu:0"), nullcontext),
    "two devices": (Rig("gpu:0", "gpu:1"), nullcontext),
    "the default device": (Rig("gpu:0"), lambda: torch.device("gpu:0")),
    "no float64": (Rig("gpu:0"), without_float64),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", FEATURES)
def test_the_numbers_are_the_cpus(name, setting):
    expected, (rig, context) = on_the_cpu(name), SETTINGS[setting]
    with context():
        found = list(numbers(FEATURES[name](rig)))
    # Only the gradients are missing on two devices, and they come last.
    has_gradients = name.startswith(("routing_and_gradients", "circuits"))
    assert len(found) == len(expected) - (has_gradients and rig.last_device is not None)
    for mine, theirs in zip(found, expected, strict=False):
        np.testing.assert_allclose(
            mine, theirs, rtol=1e-4, atol=1e-5 * max(1, np.abs(np.nan_to_num(theirs)).max())
        )


def test_the_device_has_cudas_rules():
    there = torch.ones(2, device="gpu:0")
    for wrong in (
        lambda: there + torch.ones(2),
        lambda: there + there.to("gpu:1"),
        lambda: torch.ones(2)[there.long()],
        there.numpy,
        without_float64()(there.double),
    ):
        with pytest.raises((RuntimeError, TypeError)):
            wrong()


def test_no_public_name_is_left_out():
    text = Path(__file__).read_text() + inspect.getsource(inspect.getmodule(random_routing))
    wanted = [name for name in hw.__all__ if not re.search("Error|Warning|__|^Connection$", name)]
    assert [name for name in wanted if not re.search(rf"[.`]{name}\b", text)] == []
