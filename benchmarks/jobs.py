"""The rows of everything.py that run in Python: each public job, beside the plain calls that it cannot do without.

A row's name starts with the public name that it times. Its function takes a workload, and returns a `Job`.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from own_code import BoostSpan, LookBack
from workloads import Encoder, Graph, Size, Text, tokenizer

import headwalk as hw

Run = Callable[[], object]


@dataclass(frozen=True)
class Job:
    run: Run
    plain: Run
    # How many times the job needs the plain call.
    calls: int = 1


ROWS: dict[str, Callable[[Size], Job]] = {}


def add(name: str, job: Callable[..., Job], workload: type = Text) -> None:
    ROWS[name] = lambda size: job(workload(size))


def row(name: str) -> Callable:
    return partial(add, name)


# Statistics


def watched(model: torch.nn.Module, run: Run, stats: object = None, **options: object) -> hw.Report:
    with hw.watch(model, stats=stats, **options) as probe:
        run()
    return probe.report()


def statistic(name: str, make: Callable[[Text], object], workload: type = Text, **options: object) -> None:
    add(name, lambda on: Job(partial(watched, on.model, on.body, make(on), **options), on.body), workload)


def four_spans(on: Text) -> hw.AttentionTo:
    passage = slice(on.length // 4, on.length // 2)
    return hw.AttentionTo({"first": 0, "passage": passage, "scattered": slice(3, None, 16), "end": -1})


def one_string(on: Text) -> hw.AttentionTo:
    return hw.AttentionTo({"text": hw.matching(tokenizer().decode(on.ids[0, 3:6]), parts=True)})


WITH_ARGUMENTS = {hw.AttentionTo: four_spans, hw.Coverage: lambda on: hw.Coverage([16, 64, 256])}
for name in hw.__all__:
    kind = getattr(hw, name)
    if isinstance(kind, type) and hw.Statistic in kind.__mro__[1:]:
        statistic(name, WITH_ARGUMENTS.get(kind, lambda on, kind=kind: kind()))

statistic("AttentionTo, one string", one_string)
statistic("Distance, on a sparse graph", lambda on: hw.Distance(), Graph)
statistic("Energy, keys=", lambda on: hw.Energy(keys=slice(1, None)))
statistic("Transport, keys=", lambda on: hw.Transport(keys=slice(1, None)))
statistic("Laplacian, on DistilBERT", lambda on: hw.Laplacian(), Encoder)
statistic("Statistic, a user's by tiles()", lambda on: LookBack())
statistic("watch", lambda on: None)
statistic("watch, examples=5", lambda on: None, examples=5)
statistic("watch, on DistilBERT", lambda on: None, Encoder)
statistic("watch, on a sparse graph", lambda on: [hw.Sinks(), hw.Walk(), hw.Transport()], Graph)
add("watch, round generate", lambda on: Job(partial(watched, on.model, on.generate), on.generate))


# Edits


def edited(on: Text, edit: object) -> object:
    with hw.intervene(on.model, edit):
        return on.body()


def edit(name: str, make: Callable[[Text], object]) -> None:
    add(name, lambda on: Job(partial(edited, on, make(on)), on.body))


def captured(on: Text) -> object:
    with hw.capture(on.model) as run:
        on.body()
    return run


def fitted_graphon(on: Text) -> hw.GraphonAttention:
    scores = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0))
    return hw.GraphonAttention(hw.estimate_graphon(scores, resolution=8), order="position")


edit("AblateSink", lambda on: hw.AblateSink())
edit("AblateSink, renormalize", lambda on: hw.AblateSink(mode="renormalize"))
edit("AblateSink, found in each layer", lambda on: hw.AblateSink("sink"))
edit("AblateHeads", lambda on: hw.AblateHeads([1, 2]))
edit(
    "KeepOnly",
    lambda on: hw.KeepOnly([("embed", "0.1 q"), ("0.1", "mlp 0"), ("mlp 0", "logits")], captured(on)),
)
edit("Knockout", lambda on: hw.Knockout(-1, [1, 2], heads=[1, 2]))
edit("recent", lambda on: hw.Knockout(None, ~(hw.recent(4) | 0)))
edit("LowRankOV", lambda on: hw.LowRankOV(8))
edit("Patch", lambda on: hw.Patch(captured(on), heads=[1]))
edit("Patch, pattern", lambda on: hw.Patch(captured(on), "pattern", heads=[1]))
edit("RouteHeads", lambda on: hw.RouteHeads(torch.full((12, 12), 0.01)))
edit("ScaleAttention", lambda on: hw.ScaleAttention(2, slice(on.length // 4, on.length // 2)))
edit("ScaleToken", lambda on: hw.ScaleToken(1, 2.0))
edit("Steer", lambda on: hw.Steer(torch.full((768,), 0.01)))
edit("Temperature", lambda on: hw.Temperature(2.0))
edit("CrossHeadRouting", lambda on: hw.CrossHeadRouting(on.model))
edit("GraphonAttention", fitted_graphon)
edit("Edit, a user's to the scores", lambda on: BoostSpan())


# Experiments


def experiment(function: Callable, on: Text, *arguments: object, **options: object) -> Run:
    return partial(function, on.model, on.inputs, *arguments, progress=False, **options)


def lead() -> object:
    return hw.logit_diff(1001, 1002)


# graphons runs its inputs twice to save memory, but one call would do.
for name in ("profile", "find_sinks", "sink_tokens", "massive_activations", "graphons"):
    add(name, lambda on, name=name: Job(experiment(getattr(hw, name), on), on.body))

add("capture", lambda on: Job(partial(captured, on), on.body))


@row("sink_ablation")
def _(on: Text) -> Job:
    """The clean call, and then the sink and its control in both modes."""
    return Job(experiment(hw.sink_ablation, on), on.logits, calls=5)


@row("norm_sweep")
def _(on: Text) -> Job:
    return Job(experiment(hw.norm_sweep, on, factors=[4, 16], layers=0), on.body, calls=3)


@row("compare")
def _(on: Text) -> Job:
    other = copy.deepcopy(on.model)
    return Job(partial(hw.compare, on.model, other, on.inputs, progress=False), on.body, calls=2)


@row("compare, with an edit")
def _(on: Text) -> Job:
    return Job(partial(hw.compare, on.model, hw.AblateSink(), on.inputs, progress=False), on.body, calls=2)


@row("length_sweep")
def _(on: Text) -> Job:
    lengths = [on.length // 2, on.length]

    def plain() -> None:
        for length in lengths:
            on.model.base_model(on.ids[:, :length], use_cache=False)

    return Job(experiment(hw.length_sweep, on, lengths=lengths), plain)


@row("evaluate")
def _(on: Text) -> Job:
    """The clean call, and one head ablated in each layer."""
    edits = {layer: hw.AblateHeads([(layer, 1)]) for layer in range(on.size.layers)}
    return Job(experiment(hw.evaluate, on, edits), on.logits, calls=1 + len(edits))


def scored_by(metric: object, plain: str, on: Text) -> Job:
    edits = {layer: hw.AblateHeads([(layer, 1)]) for layer in range(on.size.layers)}
    return Job(experiment(hw.evaluate, on, edits, metric=metric), getattr(on, plain), calls=1 + len(edits))


add("evaluate, kl", partial(scored_by, "kl", "logits"))
add("prob_diff", partial(scored_by, hw.prob_diff(range(1001, 1051), range(1051, 1101)), "last_logits"))
add("log_prob", partial(scored_by, hw.log_prob(1001), "last_logits"))


@row("patch_heads")
def _(on: Text) -> Job:
    """The source, the clean input, and one head in each layer."""
    run = experiment(hw.patch_heads, on, on.sources.tolist(), metric=lead(), heads=[1])
    return Job(run, on.last_logits, calls=2 + on.size.layers)


@row("patch_heads, pruning")
def _(on: Text) -> Job:
    """The mean, one head in each layer, and one size in four orders. Both passes begin with a clean call."""
    run = experiment(hw.patch_heads, on, "mean", metric=lead(), heads=[1], prune=[1])
    return Job(run, on.last_logits, calls=7 + on.size.layers)


@row("patch_heads, by gradient")
def _(on: Text) -> Job:
    run = experiment(hw.patch_heads, on, on.sources.tolist(), metric=lead(), method="gradient", verify=0)
    return Job(run, lambda: (on.last_logits(), on.backward()))


@row("patch_paths, by gradient")
def _(on: Text) -> Job:
    run = experiment(hw.patch_paths, on, on.sources.tolist(), metric=lead(), method="gradient", verify=0)
    return Job(run, lambda: (on.last_logits(), on.backward()))


@row("edge_effects")
def _(on: Text) -> Job:
    return Job(experiment(hw.edge_effects, on, metric=lead(), verify=0), on.backward)


@row("copying_scores")
def _(on: Text) -> Job:
    """It calls no model. The product that it cannot do without is the unembedding times the embedding."""
    embedding = on.model.get_input_embeddings().weight
    return Job(partial(hw.copying_scores, on.model), lambda: embedding.T @ embedding)
