"""Whatever the user does between two decoding steps, the steps that wait give what they give one at a time."""

import copy
import gc
import random
import weakref
from contextlib import ExitStack, nullcontext, suppress

import pytest
import reference
import torch
import transformers as tf
from edit_cases import MATRIX, Boost, Triple
from models import bridge, tiny, token_lists

import headwalk as hw
from headwalk.api.meter import Meter
from headwalk.tap.tap import MAX_LOOPS, Tap

STATS = {
    "sinks": [hw.Sinks()],
    "many": [hw.Sinks(), hw.Walk(), hw.Transport(), hw.Energy(), hw.Contribution(), hw.Norms()],
}
MODES = [torch.no_grad, torch.inference_mode, torch.enable_grad]


class ByStep(hw.Edit):
    """Gives the cached keys other values at every third step."""

    def values(self, values, tile):
        return values * (1 + int(tile.query_positions.max()) // 3)


EDITS = [
    [hw.AblateSink()],
    [hw.AblateSink(mode="renormalize", heads=[1]), hw.Temperature(0.5, queries=slice(7, None))],
    [hw.Knockout("generated", [1, 7], layers=1), hw.AblateSink("sink")],
    [hw.Knockout(None, "generated", mode="drop", heads=[0, 2])],
    [hw.AblateHeads([1])],
    [hw.AblateHeads([0], layers=0, queries=[2, 9])],
    [hw.LowRankOV(2)],
    [hw.RouteHeads(MATRIX)],
    [hw.ScaleAttention(2.0, 0, queries=[1, 8])],
    [Boost(1.0)],
    [Triple(queries=[1, 8])],
    [ByStep(layers=1)],
]


class Stop(Exception):
    pass


def stop(*_):
    raise Stop


def scale_keys(model, cache):
    cache.layers[1].keys.data[:, :, 0] *= 1.5


def negate_values(model, cache):
    cache.layers[0].values.data[:, 0, 0].neg_()


def swap_keys(model, cache):
    keys = cache.layers[0].keys.data
    keys[:, :, :2] = keys[:, :, :2].flip(2)


def replace_keys(model, cache):
    cache.layers[0].keys = cache.layers[0].keys * 0.9


def clone_tensors(model, cache):
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


def reorder(model, cache):
    cache.reorder_cache(torch.tensor([1, 0]))


def crop(model, cache):
    # A static cache, or a sliding one that is full, cannot.
    with suppress(RuntimeError, AttributeError):
        cache.crop(-1)


def change_one_weight(model, cache):
    model.model.layers[0].self_attn.o_proj.weight.data[3, 5] += 1


def replace_weights(model, cache):
    linear = model.model.layers[1].self_attn.v_proj
    with torch.inference_mode(False):
        linear.weight = torch.nn.Parameter(linear.weight.detach().flip(0))


def change_small_parameters(model, cache):
    """The norms' gains, and any biases and learned sinks."""
    for parameter in model.model.layers[1].parameters():
        if parameter.ndim == 1:
            parameter.data[::2] += 0.25


ALLOWED = [scale_keys, negate_values, swap_keys, replace_keys, clone_tensors]
ALLOWED += [change_one_weight, replace_weights, change_small_parameters]


def new_cache(model, is_static):
    return (
        tf.StaticCache(model.config, max_cache_len=40) if is_static else tf.DynamicCache(config=model.config)
    )


def own_loop(model, draw, report, edits):
    caches = [new_cache(model, draw.random() < 0.3) for _ in range(draw.choice([1, 1, 2]))]

    def call(cache, tokens=1):
        ids = [[draw.randrange(3, 30) for _ in range(tokens)] for _ in range(2)]
        model(torch.tensor(ids), past_key_values=cache)

    for cache in caches:
        call(cache, 5)
    for _ in range(14):
        cache, luck = draw.choice(caches), draw.random()
        if luck < 0.2:
            draw.choice(ALLOWED)(model, cache)
        elif luck < 0.22:
            draw.choice([reorder, crop])(model, cache)
        elif luck < 0.23 and not torch.is_grad_enabled():
            cache = copy.deepcopy(cache)
        elif luck < 0.24:
            edits.enter_context(hw.intervene(model, hw.Temperature(2.0)))
        elif luck < 0.3:
            report()
        elif luck < 0.32:
            part = draw.choice([model.model.embed_tokens, model.model.layers[1], model.model.norm])
            with part.register_forward_pre_hook(stop), suppress(Stop):
                call(cache)
        call(cache, 2 if draw.random() < 0.05 else 1)


def generate_with_callback(model, draw, report, edits):
    cache = new_cache(model, draw.random() < 0.3)

    def between(*given):
        if (luck := draw.random()) < 0.2:
            draw.choice(ALLOWED)(model, cache)
        elif luck < 0.22:
            reorder(model, cache)
        elif luck < 0.3:
            report()
        return given[-1]

    options = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": None, "past_key_values": cache}
    if draw.random() < 0.5:
        options["logits_processor"] = [between]
    else:
        model.model.register_forward_hook(between)
    model.generate(torch.tensor(token_lists(5, 5)), **options)


def plain_generate(model, draw, report, edits):
    cache = draw.choice(["dynamic", "static"])
    ids = torch.tensor(token_lists(5, 5))
    model.generate(ids, max_new_tokens=12, do_sample=False, eos_token_id=None, cache_implementation=cache)


def outcome(seed, run):
    """The reports that were handed out, and then any refusal."""
    draw = random.Random(seed)
    family = draw.choice(["llama", "llama", "mistral", "gemma3", "gpt_oss"])
    model, stats = copy.deepcopy(tiny(family)), STATS[draw.choice(list(STATS))]
    is_edited = run is plain_generate or draw.random() < 0.4
    chosen = EDITS[seed % len(EDITS)] if is_edited else []
    reports = []
    try:
        with draw.choice(MODES)(), ExitStack() as edits:
            for edit in chosen:
                edits.enter_context(hw.intervene(model, edit))
            with hw.watch(model, stats=stats, per_input=True) as probe:
                run(model, draw, lambda: reports.append(probe.report()), edits)
            reports.append(probe.report())
    except hw.HeadwalkError as error:
        return reports, error
    return reports, None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("run", "seed"),
    [
        (run, seed)
        for run, count in ((own_loop, 36), (generate_with_callback, 12), (plain_generate, 12))
        for seed in range(count)
    ],
)
def test_any_history_gives_the_same_numbers_or_the_same_refusal(run, seed, monkeypatch):
    monkeypatch.setattr("headwalk.tap.steps.MAX_STEPS", 4 if seed % 5 == 0 else 64)
    reports, error = outcome(seed, run)
    monkeypatch.setattr(Tap, "_may_wait", lambda *_: False)
    expected, refusal = outcome(seed, run)
    assert repr(error) == repr(refusal)
    for report, wanted in zip(reports, expected, strict=True):
        reference.assert_same(report, wanted)
        for name in ("lengths", "edits"):
            assert report.protocol[name] == wanted.protocol[name]


@pytest.fixture
def shown(monkeypatch):
    """How many rows each call of layer 0 had when it was measured."""
    sizes, observe = [], Meter.observe_layers

    def counting(meter, forward, layers, edits):
        sizes.extend(call.tokens.new for sublayer, call in layers if sublayer.layer == 0)
        observe(meter, forward, layers, edits)

    monkeypatch.setattr(Meter, "observe_layers", counting)
    return sizes


def decode(model, ids, cache, between=lambda step: None):
    for step, part in enumerate((ids[:, :5], *ids[:, 5:].split(1, 1))):
        model(part, past_key_values=cache)
        between(step)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("family", "is_static"), [("gpt2", False), ("gemma3", False), ("gemma3", True)])
def test_a_loop_is_joined_and_matches_the_dense_reference(mode, family, is_static, shown):
    model, texts = tiny(family), token_lists(15)
    with mode(), hw.watch(model) as probe:
        decode(model, torch.tensor(texts), new_cache(model, is_static))
    assert shown == [5, 10]
    reference.assert_matches(probe.report(), reference.statistics(model, texts))


@pytest.mark.parametrize("change", [scale_keys, change_one_weight])
def test_a_hook_from_before_the_block_may_make_a_change_after_every_step(change, monkeypatch):
    reports = []
    for may_wait in (Tap._may_wait, lambda *_: False):
        monkeypatch.setattr(Tap, "_may_wait", may_wait)
        model = copy.deepcopy(tiny("llama"))
        model.model.register_forward_hook(lambda *call, model=model: change(model, call[2].past_key_values))
        with hw.watch(model) as probe:
            model.generate(torch.tensor(token_lists(5)), max_new_tokens=6, do_sample=False, eos_token_id=None)
        reports.append(probe.report())
    reference.assert_same(*reports)


@pytest.mark.parametrize("family", ["t5", "bloom", "deepseek", "bridge", "lora"])
@torch.no_grad()
def test_loops_on_other_architectures(family, monkeypatch, shown):
    model, ids = tiny("llama" if family in ("bridge", "lora") else family), torch.tensor(token_lists(10))
    if family == "bridge":
        model = bridge(model)
    elif family == "lora":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules=["v_proj", "o_proj"], init_lora_weights=False)
        model = peft.get_peft_model(copy.deepcopy(model), config).eval()
    encoded = {"encoder_outputs": model.encoder(ids)} if family == "t5" else None

    def run():
        cache = tf.DynamicCache()
        cache = tf.EncoderDecoderCache(cache, tf.DynamicCache()) if encoded else cache
        for step, part in enumerate((ids[:, :4], *ids[:, 4:].split(1, 1))):
            with model.disable_adapter() if family == "lora" and step > 3 else nullcontext():
                if encoded:
                    model(decoder_input_ids=part, past_key_values=cache, **encoded)
                else:
                    model(part, past_key_values=cache)

    reports = []
    for may_wait in (Tap._may_wait, lambda *_: False):
        monkeypatch.setattr(Tap, "_may_wait", may_wait)
        with hw.watch(model.decoder if encoded else model) as probe:
            run()
        reports.append(probe.report())
    reference.assert_same(*reports)
    assert shown[1] > 1 or family == "deepseek"


@pytest.mark.parametrize("change", [scale_keys, change_one_weight, change_small_parameters])
def test_only_the_step_after_a_change_is_measured_alone(change, shown):
    model = copy.deepcopy(tiny("llama"))
    cache = new_cache(model, is_static=False)
    with torch.inference_mode(), hw.watch(model):
        decode(model, torch.tensor(token_lists(15)), cache, lambda step: step == 5 and change(model, cache))
    assert shown == [5, 5, 1, 4]


@pytest.mark.parametrize(
    "edit",
    [hw.AblateSink(), hw.Knockout(None, 1), hw.Temperature(2), hw.AblateHeads([1]), hw.RouteHeads(MATRIX)],
    ids=lambda edit: type(edit).__name__,
)
def test_steps_under_a_closed_form_are_joined(edit, shown):
    model, ids = tiny("llama"), torch.tensor(token_lists(5))
    with hw.intervene(model, edit):
        with hw.watch(model) as steps:
            text = model.generate(ids, max_new_tokens=10, do_sample=False, eos_token_id=None)
        assert shown == [5, 9]
        with hw.watch(model) as whole:
            model(text[:, :-1])
    reference.assert_same(steps.report(), whole.report(), rtol=1e-3)


@torch.no_grad()
def test_finished_loops_do_not_pile_up():
    model, ids = tiny("llama"), torch.tensor(token_lists(9))
    with hw.watch(model):
        caches = [model(ids[:, :5]).past_key_values for _ in range(MAX_LOOPS + 3)]
        for part in ids[:, 5:].split(1, 1):
            for cache in caches:
                model(part, past_key_values=cache)
        alive = weakref.WeakSet(caches)
        del caches, cache
        gc.collect()
        assert len(alive) == MAX_LOOPS
        model(ids)
        gc.collect()
        assert not alive
