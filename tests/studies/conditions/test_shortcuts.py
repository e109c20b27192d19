"""Conditions give what whole runs give, whichever shortcut a model allows."""

import random
import threading
from functools import partial

import numpy as np
import pytest
import torch
from edit_cases import spec
from edit_reference import assert_close, edited_run
from graph_models import Net, dense_run, random_graphs
from media import llava, pictures
from models import TEXT_FAMILIES, VOCAB, bridge, build, in_host, padded, tiny, token_lists
from shortcut_cases import INPUTS, assert_as_plain_runs, conditions, every_logit, saying
from torch import nn
from work import Work
from written_models import Cell, Mixer, Small

import headwalk as hw
from headwalk.studies.conditions import running, shortcuts
from headwalk.studies.conditions.stacking import Row, calls_for

QUIET = {"progress": False}
WHOLE = {"forward": lambda model, batch: model(**batch), "progress": False}
TOKENS, STACKING, BLOCKS, NONE = "EARLIER_TOKENS", "STACKING", "EARLIER_BLOCKS", "NONE"
HEADS = {f"{layer}.{head}": hw.AblateHeads([(layer, head)]) for layer in range(2) for head in range(4)}


def values(result):
    return torch.tensor(result.per_input("value").values)


def deep(family, **options):
    return tiny(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 4}, **options)


@pytest.mark.parametrize("metric", ["own", "built in"])
@pytest.mark.parametrize("host", ["transformers", "nnsight", "bridge"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_every_kind_of_edit_in_every_host(family, host, metric):
    hosted = in_host(deep(family), host)
    assert_as_plain_runs(hosted, conditions(4), metric, STACKING if family == "bert" else TOKENS)


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, "bloom", "falcon", "gptj", "deepseek", "qwen3_5"])
def test_every_family(family):
    edits = {name: edit for name, edit in conditions(2).items() if not isinstance(edit, hw.LowRankOV)}
    if family == "qwen3_5":
        # A hybrid, with one attention layer.
        edits = {n: hw.AblateHeads([n % 4], queries=n // 4 + 1) for n in range(8)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "_LEAST_GAIN", 0)
        assert_as_plain_runs(
            tiny(family), edits, "own", STACKING if family in ("bert", "qwen3_5") else TOKENS
        )


@pytest.mark.parametrize("seed", range(6))
def test_drawn_conditions_match_the_dense_reference(seed):
    draw = random.Random(seed)
    model = deep(draw.choice(["gpt2", "neox", "mistral"]))
    inputs = token_lists(*(draw.randint(4, 14) for _ in range(draw.randint(1, 4))), seed=seed)
    places = [(draw.randrange(4), draw.randrange(4), draw.randrange(-4, 4)) for _ in range(14)]
    places = sorted(set(places))
    edits = {place: hw.AblateHeads([place[:2]], queries=place[2]) for place in places}
    with saying(TOKENS):
        found = values(hw.evaluate(model, inputs, edits, batch_size=draw.randint(1, 4), **QUIET))
    for row, ids in enumerate(inputs):
        wanted = []
        for layer, head, query in places:
            logits = edited_run(model, ids, [spec("heads", heads=[head], layers=[layer], queries=[query])])[0]
            wanted.append(nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:])))
        assert_close(found[row], torch.stack(wanted), 1e-5)


def test_an_edit_that_changes_nothing_that_is_read_has_no_effect_at_all():
    model, metric = deep("llama"), hw.logit_diff(5, 6, position=3)
    edits = {(n, h): hw.AblateHeads([(n, h)], queries=slice(4, None)) for n in range(4) for h in range(4)}
    with saying(TOKENS):
        assert not hw.evaluate(model, INPUTS, edits, metric=metric, **QUIET).per_input("effect").any()
        assert not hw.patch_heads(model, INPUTS, INPUTS, metric=metric, **QUIET).per_input("effect").any()


def test_a_vit_is_stacked():
    model, images = deep("vit"), torch.randn(3, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    edits = {(n, h): hw.AblateHeads([(n, h)]) for n in range(4) for h in range(4)}
    run = partial(hw.evaluate, model, {"pixel_values": images}, edits, metric=hw.logit_diff(0, 1))
    with saying(STACKING):
        assert_close(values(run(**QUIET))[0], values_by_hand(model, images, edits)[0], 1e-5)


@torch.no_grad()
def values_by_hand(model, images, edits):
    found = []
    for edit in edits.values():
        with hw.intervene(model, edit):
            logits = model(images).logits
        found.append(logits[:, 0] - logits[:, 1])
    return torch.stack(found, 1)


@pytest.mark.parametrize("kind", ["gps", "gatv2"])
def test_a_graph_model_starts_at_the_edited_layer(kind):
    def total(output, batch):
        return output.new_zeros(batch.num_graphs).index_add(0, batch.batch, output[:, 0])

    net, graphs = Net(kind), random_graphs(9, 6, 12)
    places = [(layer, key) for layer in range(2) for key in range(5)]
    edits = {place: hw.AblateSink(place[1], layers=place[0]) for place in places}
    with saying(BLOCKS):
        found = values(hw.evaluate(net, graphs, edits, metric=total, **QUIET))
    for row, graph in zip(found, graphs, strict=True):
        wanted = [
            dense_run(net, graph, [spec("drop", keys=[k], layers=[n])])[0][:, 0].sum() for n, k in places
        ]
        assert_close(row, torch.stack(wanted))


def test_an_encoder_decoder_starts_at_the_edited_block():
    batch = {"input_ids": torch.tensor(token_lists(7, 7)), "labels": torch.tensor(token_lists(5, 5, seed=1))}
    edits = {(n, h): hw.AblateHeads([(n, h)]) for n in range(6) for h in range(2)}
    model = tiny("t5")
    with saying(BLOCKS):
        found = values(hw.evaluate(model, batch, edits, **QUIET))
    for column, edit in zip(found.T, edits.values(), strict=True):
        with torch.no_grad(), hw.intervene(model, edit):
            logits = model(**batch).logits
        assert_close(
            column, nn.functional.cross_entropy(logits.mT, batch["labels"], reduction="none").mean(1)
        )


def test_a_model_that_reads_images_starts_at_the_edited_block():
    model, processor = llava()
    batch = dict(processor(pictures(2), ["<image> w5 w6 w7", "<image> w8 w9 w4"], return_tensors="pt"))
    heads = model.config.text_config.num_attention_heads
    edits = {(h, q): hw.AblateHeads([(1, h)], queries=q) for h in range(heads) for q in (-3, -2)}
    with saying(BLOCKS, "forward="):
        assert_close(*(values(hw.evaluate(model, batch, edits, **how)) for how in (QUIET, WHOLE)), 1e-5)


class Summing(Small):
    """Its head reads every block's output."""

    def encode(self, idx, keep=None):
        x, total = self.words(idx), 0
        for cell in self.cells:
            x = cell(x, keep)
            total = total + x
        return total


class Sharing(Cell):
    """The blocks also write to a list that they are all given."""

    def forward(self, x, notes):
        notes.append(self.mixer(self.norm(x), None))
        return x + sum(notes)


class Noting(Small):
    def forward(self, idx):
        x, notes = self.words(idx), []
        for cell in self.cells:
            x = cell(x, notes)
        return self.out(x)


class Centring(Small):
    """Its inputs affect each other."""

    def forward(self, idx):
        x = self.encode(idx)
        return self.out(x - x.mean(0))


class InPlace(Small):
    def encode(self, idx, keep=None):
        x = self.words(idx)
        for cell in self.cells:
            x = cell(x, keep).mul_(0.7)
        return x


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (Small, STACKING),
        (InPlace, STACKING),
        (Summing, (STACKING, "SkippedWhatIsNeeded")),
        (partial(Noting, cell=Sharing), NONE),
        (Centring, BLOCKS),
    ],
)
def test_models_written_by_hand(make, said):
    model, ids = make(order=(0, 1, 2)), torch.tensor(token_lists(8, 8, 8))
    edits = {
        (layer, head): hw.AblateHeads(
            [(layer, head)], queries=hw.each([head, None, 6] if head else [1, 2, 3])
        )
        for layer in range(3)
        for head in range(3)
    }
    with saying(*np.atleast_1d(said)):
        found = values(hw.evaluate(model, ids, edits, metric=hw.logit_diff(5, 6, position=-1), **QUIET))
    for column, edit in zip(found.T, edits.values(), strict=True):
        with torch.no_grad(), hw.intervene(model, edit):
            logits = model(ids)[:, -1]
        assert_close(column, logits[:, 5] - logits[:, 6], 1e-5)


class Leaking(Cell):
    """It also adds whatever its attention leaves in a list, which stays empty where that does not run."""

    def forward(self, x, real=None):
        left = []
        return x + self.mixer(self.norm(x), real, left) + sum(left)


class Leaving(Mixer):
    def forward(self, x, real, left):
        left.append(x.tanh())
        return super().forward(x, real)


def test_a_handover_is_checked_at_each_layer():
    """The probe is at the first layer, and only the last is unusual."""
    model, ids = Small(order=(0, 1, 2)), torch.tensor(token_lists(8, 8, 8))
    model.cells[2] = Leaking("fused")
    model.cells[2].mixer = Leaving("fused")
    edits = {(layer, head): hw.AblateHeads([(layer, head)]) for layer in range(3) for head in range(3)}
    run = partial(hw.evaluate, model, ids, edits, metric=hw.logit_diff(5, 6, position=-1), **QUIET)
    with saying(STACKING, "SkippedWhatIsNeeded", "forward="):
        whole = run(forward=lambda model, batch: model(batch["input_ids"]))
        assert_close(values(run()), values(whole), 1e-5)


@pytest.mark.parametrize("kind", ["GPTNeoXJapaneseForCausalLM", "AfmoeForCausalLM"])
def test_families_that_are_particular_about_the_attentions_output(kind):
    """The first returns a bias beside it, in its last layer alone. The second needs z in its own layout."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": VOCAB}
    if kind.startswith("Afmoe"):
        sizes |= {"head_dim": 8, "intermediate_size": 16, "moe_intermediate_size": 16, "num_experts": 2}
        sizes |= {"num_experts_per_tok": 2, "num_key_value_heads": 4}
    model = build(kind, **sizes, bos_token_id=1, eos_token_id=None)
    edits = {
        (layer, head): hw.AblateHeads([(layer, head)], queries=-1) for layer in range(3) for head in range(4)
    }
    assert_as_plain_runs(model, edits, "own", TOKENS)


def steer_fourth(tensor):
    tensor = tensor.clone()
    tensor[:, 3] += 1
    return tensor


class Steered(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return steer_fourth(self.inner(x))


def test_the_users_code_sees_only_whole_runs():
    """Each of these picks a token by its index, which a shortcut would move."""
    model = deep("llama")
    mlp = model.model.layers[0].mlp
    with mlp.register_forward_hook(lambda module, args, output: steer_fourth(output)):
        assert_as_plain_runs(model, conditions(4), "built in", "hooks of the user's")
    with nn.modules.module.register_module_forward_hook(
        lambda m, a, out: steer_fourth(out) if m is mlp else None
    ):
        assert_as_plain_runs(model, conditions(4), "built in", "hooks of the user's")
    with hw.intervene(model, hw.AblateSink()):
        assert_as_plain_runs(model, conditions(4), "built in", "watched or edited")
    plain = mlp.forward
    mlp.forward = lambda x: steer_fourth(plain(x))
    assert_as_plain_runs(model, conditions(4), "built in", "hooks of the user's")
    assert_as_plain_runs(in_host(model, "nnsight"), conditions(4), "built in", "hooks of the user's")
    del mlp.forward
    hosted = bridge(model)
    with hosted.hooks([("blocks.0.hook_mlp_out", lambda tensor, hook: steer_fourth(tensor))]):
        assert_as_plain_runs(hosted, conditions(4), "built in", "hooks of the user's")
    model.model.layers[0].mlp = Steered(mlp)
    assert_as_plain_runs(model, conditions(4), "built in", STACKING)


def test_a_hook_on_the_head_is_given_every_token():
    model, shapes = deep("gpt2"), set()
    model.lm_head.register_forward_hook(lambda module, args, output: shapes.add(output.shape))
    assert_as_plain_runs(model, HEADS, "built in", "hooks of the user's")
    assert shapes == {(4, 11, VOCAB)}


def test_rotation_that_depends_on_the_length_keeps_all_tokens():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10000.0}
    assert_as_plain_runs(deep("llama", rope_parameters=rope), conditions(4), "built in", STACKING)


def test_a_longer_batch_is_checked_again():
    """A hand-written layer that mixes a batch's inputs only beyond their sixth token."""

    class LateCentring(Small):
        def forward(self, idx):
            x = self.encode(idx)
            return self.out(x - x.mean(0) * (torch.arange(x.shape[1]) > 5)[:, None])

    model, batches = LateCentring(order=(0, 1, 2)), [torch.tensor(token_lists(n, n)) for n in (5, 9)]
    edits = {(n, h): hw.AblateHeads([(n, h)]) for n in range(3) for h in range(3)}
    run = partial(hw.evaluate, model, batches, edits, metric=hw.logit_diff(5, 6, position=-1), **QUIET)
    with saying(STACKING, BLOCKS, "forward="):
        assert_close(values(run()), values(run(forward=lambda model, batch: model(batch))), 1e-5)


def test_an_edits_own_error_comes_from_a_whole_run_and_names_its_condition():
    class Broken(hw.Edit):
        def z(self, z, tile):
            return z * torch.nan

    with pytest.raises(hw.InputError, match=r"In condition 'bad'.*returned NaN") as caught:
        hw.evaluate(deep("gpt2"), INPUTS, conditions(4) | {"bad": Broken(layers=3)}, **QUIET)
    assert caught.value.partial_report["effect"].notnull().sum() == len(conditions(4))


def test_another_thread_runs_the_model_as_it_is():
    model, batch, seen = deep("gpt2"), padded(INPUTS), []
    plain = model(**batch).logits

    class Waiting(hw.Edit):
        def z(self, z, tile):
            other = threading.Thread(target=lambda: seen.append(model(**batch).logits))
            other.start()
            other.join()
            return -z

    with saying(TOKENS):
        hw.evaluate(model, INPUTS, {n: Waiting(layers=3, heads=[n]) for n in range(4)}, **QUIET)
    assert len(seen) == 4 and all(torch.equal(logits, plain) for logits in seen)


@pytest.mark.parametrize("setting", ["bfloat16", "autocast", "inference mode", "float64"])
def test_other_arithmetic(setting):
    dtype = getattr(torch, setting, None) if "float" in setting else torch.float32
    model = deep("llama").to(dtype)
    run = partial(hw.evaluate, model, INPUTS, conditions(4), metric="kl")
    with (
        torch.autocast("cpu", enabled=setting == "autocast"),
        torch.inference_mode(setting == "inference mode"),
        saying(TOKENS, "forward="),
    ):
        found, whole = values(run(**QUIET)), values(run(**WHOLE))
    assert_close(found, whole, 2e-2 if setting in ("bfloat16", "autocast") else 1e-5)


def test_the_other_studies_take_the_same_shortcuts():
    model, metric = deep("llama"), hw.logit_diff(5, 6)
    sources = token_lists(*map(len, INPUTS), seed=1)
    studies = {
        "effect": partial(
            hw.patch_heads, model, INPUTS, sources, metric=metric, sites=("z", "pattern", "v", "q", "k")
        ),
        "exact": partial(hw.patch_heads, model, INPUTS, sources, metric=metric, method="gradient", verify=16),
        "sink": partial(hw.sink_ablation, model, INPUTS, by="head"),
        "token_score": partial(hw.norm_sweep, model, INPUTS),
    }
    for key, run in studies.items():
        with saying(TOKENS, "forward="):
            found, whole = (run(**how).per_input(key).values for how in (QUIET, WHOLE))
        np.testing.assert_allclose(found, whole, atol=2e-5)
    with saying(TOKENS, "forward="):
        found, whole = (
            hw.edge_effects(model, INPUTS[:1], metric=metric, **how).edges for how in (QUIET, WHOLE)
        )
    np.testing.assert_allclose(found["exact"], whole["exact"], atol=2e-5)


@pytest.mark.parametrize(
    ("first_difference", "queries", "share"), [(0, None, 0.65), (20, None, 0.3), (0, -1, 0.15)]
)
def test_the_work_that_is_spared(first_difference, queries, share):
    model = tiny("gpt2", n_layer=6, n_head=8)
    inputs, sources = (torch.tensor(token_lists(30, 30, seed=seed)) for seed in (0, 1))
    sources[:, :first_difference] = inputs[:, :first_difference]
    counts = []
    for how in (QUIET, WHOLE):
        with Work() as work:
            hw.patch_heads(model, inputs, sources, metric=hw.logit_diff(5, 6), queries=queries, **how)
        counts.append(work.products)
    assert counts[0] < share * counts[1]


def test_memory_stays_within_the_budget(monkeypatch):
    model, inputs = deep("gpt2"), token_lists(40, 40)
    edits = {(n, q): hw.AblateHeads([(n, 0)], queries=q) for n in (0, 3) for q in range(24)}
    largest = []
    for budget in (2**28, 2**17, 2**12):
        monkeypatch.setattr(shortcuts, "memory_budget", lambda host, budget=budget: budget)
        with saying(NONE if budget == 2**12 else TOKENS), Work() as work:
            found = values(hw.evaluate(model, inputs, edits, metric=every_logit_unmasked, **QUIET))
        largest.append((work.largest, found))
    assert largest[1][0] <= 2**17 < largest[0][0]
    assert_close(largest[1][1], largest[2][1], 1e-5)


def every_logit_unmasked(logits, batch):
    return every_logit(logits, {"attention_mask": 1})


@pytest.mark.parametrize("seed", range(20))
def test_each_row_is_in_one_call_that_covers_it_and_fits(seed):
    draw = random.Random(seed)
    starts = [draw.randrange(60) for _ in range(draw.randint(1, 80))]
    rows = [Row(start, start + draw.randint(1, 30), n, 0) for n, start in enumerate(starts)]
    calls = list(calls_for(rows, 200))
    assert sorted(row for call in calls for row in call.rows) == sorted(rows)
    for call in calls:
        assert all(call.start <= row.start and row.stop <= call.stop for row in call.rows)
        assert len(call.rows) * (call.stop - call.start) <= 200
