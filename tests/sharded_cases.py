"""Run by hosts/test_sharded.py under torchrun: `sharded_cases.py FOLDER [PATTERN]`.

Each case compares a sharded model with the dense reference, or with the same model held whole by each process.
"""

import json
import re
import sys
import time
import traceback
import warnings
import weakref
from datetime import timedelta
from functools import partial

import pytest
import reference
import torch
import torch.distributed as dist
import torch.distributed.fsdp
import transformers as tf
import xarray as xr
from edit_cases import CASES as EDITS
from edit_cases import assert_edits_match, random_routing, steers
from models import attachments, padded, tiny, token_lists
from run import studies
from sharding import WAYS, both, folder, from_all, fsdp2, loaded, split_by, whole_gradients

import headwalk as hw
from headwalk.hosts import fingerprints
from headwalk.hosts.finding.linears import Projections
from headwalk.tap.layer_steps import LayerSteps

INPUTS = token_lists(12, 14, 11)
BATCH = padded(INPUTS, "left")
IDS = torch.tensor(token_lists(12, 12))
CASES = {}
close = partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5)


def case(*variants):
    def register(function):
        for variant in variants or [()]:
            arguments = variant if isinstance(variant, tuple) else (variant,)
            CASES["-".join([function.__name__, *arguments])] = partial(function, *arguments)

    return register


def own_inputs(way):
    """Under FSDP each process has inputs of its own, here of other lengths and in other numbers."""
    return INPUTS if way == "tp" or dist.get_rank() == 0 else token_lists(15, 10, seed=1)


def watched(model, batch, **options):
    with torch.no_grad(), hw.watch(model, **options) as probe:
        model(**batch)
    return probe.report()


def assert_same_in_both(result):
    xr.testing.assert_identical(*from_all(result.data))


@case(
    *WAYS,
    ("tp", "llama", "eager"),
    *(("tp", family) for family in ("neox", "qwen3", "gemma2", "gpt_oss", "phi3", "olmo2", "deepseek")),
    *(("fsdp2", family) for family in ("gpt2", "gemma2", "gpt_oss", "gptj")),
)
def watch(way, family="llama", attention=None):
    whole, model = both(way, family, attention)
    inputs = own_inputs(way)
    batch, expected, before = padded(inputs), reference.statistics(whole, inputs), attachments(model)
    with torch.no_grad():
        plain = model(**batch).logits
    # The first call finds how each layer is built, and later ones rely on that.
    for mode in (torch.no_grad, torch.no_grad, torch.enable_grad):
        with mode(), hw.watch(model, per_input=True) as probe:
            logits = model(**batch).logits
        report = probe.report()
        reference.assert_matches(report, expected, [key for key in expected if key in report])
        assert "connection_energy" in report and "isometry_deviation" in report
        assert logits.requires_grad or torch.equal(logits, plain)
    assert attachments(model)[0] == before[0]
    if way == "tp":
        assert_same_in_both(report)


@case("tp", "fsdp2", ("tp", "qwen3_5"))
def further_statistics(way, family="llama"):
    whole, model = both(way, family)
    kinds = hw.Bounds, hw.Contribution, hw.Energy, hw.HeadRoles, hw.HeadWrites, hw.MaxLogit, hw.Norms
    stats = [*(kind() for kind in kinds), hw.Received(), hw.AttentionTo({"first": 0})]
    # Qwen3.5's gate leaves it no fixed OV maps.
    stats += [hw.Laplacian()] if family == "llama" else []
    for options in ({"stats": stats}, {"max_rows": 4}):
        expected = watched(whole, BATCH, **options)
        reference.assert_same(watched(model, BATCH, **options), expected, rtol=2e-3)


@case("tp")
def one_head_each_under_inference_mode(way):
    whole, model = both(way, num_attention_heads=2, num_key_value_heads=2)
    with torch.inference_mode():
        reference.assert_same(watched(model, BATCH), watched(whole, BATCH))
        with hw.intervene(model, knockout := hw.Knockout(None, 0, heads=[1])), hw.intervene(whole, knockout):
            close(model(IDS).logits, whole(IDS).logits)


@case("tp", "fsdp2")
def generate(way):
    whole, model = both(way)
    prompts = padded(own_inputs(way), "left")
    del prompts["position_ids"]
    for edits in ([], [hw.AblateHeads([3]), hw.Knockout(None, 0, heads=[0])]):
        reports, texts = [], []
        for each in (model, whole):
            with hw.intervene(each, *edits) if edits else torch.no_grad(), hw.watch(each) as probe:
                texts.append(each.generate(**prompts, max_new_tokens=6, do_sample=False))
            reports.append(probe.report())
        assert torch.equal(*texts)
        reference.assert_same(*reports)


def in_steps(model, stats=None):
    cache = tf.DynamicCache(config=model.config)
    with torch.no_grad(), hw.watch(model, stats=stats) as probe:
        for part in (IDS[:, :7], *IDS[:, 7:].split(1, 1)):
            model(part, past_key_values=cache)
            if dist.get_rank() == 0 and cache.get_seq_length() == 10:
                probe.report()
    return probe.report()


@case("tp", "fsdp2")
def a_loop_of_ones_own(way):
    whole, model = both(way)
    expected = reference.statistics(whole, IDS.tolist())
    reference.assert_matches(in_steps(model), expected)
    reference.assert_matches(in_steps(model, hw.Sinks()), expected, reference.SINKS)


class Streamer(tf.generation.BaseStreamer):
    def put(self, value):
        pass

    def end(self):
        pass


@case("tp", "fsdp2")
def weights_are_read_seldom_and_let_go(way):
    _, model = both(way, num_hidden_layers=6)
    reads, alive, read = [], [], Projections.read
    # Waiting steps would keep copies of their own.
    keep_copies = LayerSteps.keep_copies

    def without_weights(layer, of_lasting, budget):
        assert not of_lasting
        keep_copies(layer, of_lasting, budget)

    def counted(*arguments):
        alive.append(sum(storage() is not None for storage in reads))
        weights = read(*arguments)
        reads.append(weakref.ref(weights.W_O.untyped_storage()))
        return weights

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Projections, "read", counted)
        patch.setattr(LayerSteps, "keep_copies", without_weights)
        watched(model, BATCH, stats=hw.Sinks())
        assert not reads
        watched(model, BATCH)
        watched(model, BATCH)
        assert len(reads) == 2 * 6
        with hw.watch(model):
            model.generate(IDS, max_new_tokens=12, do_sample=False)
        # Only FSDP must read them at each step, and it has gathered them anyway.
        assert way == "fsdp2" or len(reads) <= (2 + 3) * 6
        with hw.watch(model):
            streamer = Streamer() if dist.get_rank() == 0 else None
            model.generate(IDS, max_new_tokens=4, do_sample=False, streamer=streamer)
        in_steps(model)
        hw.copying_scores(model)
        with hw.intervene(model, hw.LowRankOV(2)):
            hw.profile(model, INPUTS, stats=[hw.Transport(), hw.HeadWrites(), hw.Norms()], progress=False)
        with torch.no_grad(), hw.capture(model, layers=[5]) as run:
            model(IDS)
        run.logit_attribution(5, 6)
    assert max(alive) <= 2 and not any(storage() for storage in reads), alive


@case("tp", ("tp", "gpt_oss"), "fsdp2", "fsdp1")
def edits(way, family="llama"):
    whole, model = both(way, family)
    for own_edits, specs in [*EDITS.values(), steers(32, 6)]:
        assert_edits_match(whole, model, own_edits, specs)
    routing, specs = random_routing(model)
    assert_edits_match(whole, model, [routing], specs)


@case("tp", "fsdp2")
def edits_from_other_runs_and_watched_edits(way):
    def results(model):
        with torch.no_grad(), hw.capture(model) as source:
            model(IDS.flip(1))
        graphon = hw.graphons(model, IDS.tolist(), resolution=3, bins=1, progress=False)
        for edit in (
            *(hw.Patch(source, site, heads=[(0, 3), (1, 0)]) for site in ("z", "pattern", "v", "q", "k")),
            hw.Patch(source, "pattern", heads=[2], queries=-1),
            hw.AblateHeads([1, 2], mode="mean", reference=INPUTS),
            hw.GraphonAttention(graphon, heads=[3]),
            hw.LowRankOV(2, heads=[2]),
        ):
            with torch.no_grad(), hw.intervene(model, edit), hw.watch(model) as probe:
                logits = model(IDS).logits
            yield logits, probe.report()

    for (expected, of_whole), (logits, report) in zip(*map(results, both(way)), strict=True):
        close(logits, expected)
        reference.assert_same(report, of_whole, rtol=1e-3)


@case("tp", "fsdp2", "fsdp_size", ("tp", "gemma2"), ("fsdp2", "gemma2"))
def capture_and_read_outs(way, family="llama"):
    whole, model = both(way, family)
    runs = []
    for each in (model, whole):
        with torch.no_grad(), hw.capture(each) as run:
            each(**BATCH)
        runs.append(run)
    for layer, name in ((0, "pattern"), (0, "head_outputs"), (1, "energy"), (1, "contributions")):
        close(*(getattr(run[layer], name)() for run in runs))
    close(*(run.unembed(run[0].write(5, 2, head=3), layer=0) for run in runs))
    xr.testing.assert_allclose(*(run.logit_attribution(5, 6) for run in runs), rtol=1e-3, atol=1e-5)
    xr.testing.assert_allclose(hw.copying_scores(model), hw.copying_scores(whole), rtol=1e-3, atol=1e-5)
    # A capture of the sharded model is one of the whole model.
    runs[0].save(path := folder() / f"{way}-{family}-{dist.get_rank()}.safetensors")
    assert hw.load_capture(path, whole).logit_attribution(5, 6).notnull().all()


@case("tp", "fsdp2", ("tp", "checkpointing"), ("fsdp2", "checkpointing"))
def gradients_of_edits_and_penalties(way, checkpointing=False):
    def gradients(model):
        if checkpointing:
            model.gradient_checkpointing_enable()
        routing, _ = random_routing(model.train(), size=0.05)
        own_edits = hw.Temperature(0.5, heads=[1, 2]), hw.Knockout(3, 0, mode="drop", heads=[3])
        with hw.intervene(model, *own_edits), hw.capture(model, grad=True) as run:
            loss = model(IDS, labels=IDS).loss
            run[0].q.retain_grad()
            (loss + run[0].entropy()[:, 3].mean() + 0.01 * run[1].energy().sum()).backward()
        with hw.intervene(model, routing):
            model(IDS, labels=IDS).loss.backward()
        with hw.watch(model):
            model(IDS, labels=IDS).loss.backward()
        return whole_gradients(model), run[0].q.grad, [gate.grad for gate in routing.parameters()]

    close(*map(gradients, both(way)), rtol=1e-3)


@case("tp", "fsdp2")
def one_process_may_read_the_results_alone(way):
    whole, model = both(way)
    with hw.watch(model) as probe, hw.capture(model) as run:
        texts = model.generate(IDS, max_new_tokens=3, do_sample=False)
    if dist.get_rank() == 1:
        reference.assert_matches(probe.report(), reference.statistics(whole, texts[:, :-1].tolist()))
        run.calls[0].save(path := folder() / f"alone-{way}.safetensors")
        close(hw.load_capture(path)[1].head_outputs(), run.calls[0][1].head_outputs())
    assert from_all(way) == [way, way]


@case("tp", "fsdp2")
def only_the_second_of_two_models_is_sharded(way):
    found = hw.compare(*both(way), INPUTS, batch_size=1, distributed=True, progress=False)
    assert found["walk_distance"].max() < 1e-3 and found["transport_distance"].max() < 1e-2


@case("tp", "fsdp2", "hybrid")
def fingerprints_are_the_whole_models(way):
    whole, model = both(way, "gpt_oss")
    for _ in range(2):
        assert torch.equal(fingerprints.weights_sample(model), fingerprints.weights_sample(whole))
        assert fingerprints.weights_checksum(model) == fingerprints.weights_checksum(whole)
        assert fingerprints.signature(model) == fingerprints.signature(whole)
        # FSDP now holds the outermost weights whole.
        model(IDS)


@case("tp", "fsdp2", "fsdp1")
def every_study(way):
    model = WAYS[way](studies.MODEL)
    for name, (function, arguments, own, _) in studies.STUDIES.items():
        if function is hw.patch_paths:
            with pytest.raises(hw.NotApplicableError, match="several processes hold its weights"):
                function(model, *arguments, **own)
            continue
        found = function(model, *arguments, batch_size=3, progress=False, distributed=True, **own)
        expected = studies.run(name, batch_size=3)
        if isinstance(found, hw.Result):
            xr.testing.assert_allclose(found.data, expected.data, rtol=2e-3, atol=1e-4)
            assert_same_in_both(found)
        else:
            studies.assert_same(found, expected, rtol=2e-3, atol=1e-4)


@case("tp", "fsdp2", "fsdp1")
def a_stopped_run_resumes(way):
    whole, model = both(way)
    inputs, path = token_lists(12, 11, 14, 13, 15, 10), folder() / f"{way}.checkpoint"
    profile = partial(hw.profile, batch_size=1, per_input=True, progress=False, checkpoint=path)

    def broken():
        yield from inputs[:4]
        if dist.get_rank() == 1:
            raise OSError("The disk has gone.")
        yield from inputs[4:]

    calls = []
    model.model.embed_tokens.register_forward_hook(lambda *_: calls.append(1))
    with pytest.raises((OSError, hw.HeadwalkError), match="disk has gone") as stop:
        profile(model, broken())
    done = stop.value.partial_report.protocol["inputs"]
    dist.barrier()
    assert done >= 3 and [file.name for file in folder().glob(f"{way}.checkpoint*")] == [path.name]
    report = profile(model, iter(inputs))
    # One finished batch is run again, to check the checkpoint.
    assert len(calls) == len(inputs) + 1
    reference.assert_matches(report, reference.statistics(whole, inputs))
    with pytest.raises(hw.FileError, match="model's weights"):
        profile(WAYS[way](tiny("llama", attention_bias=True, seed=1)), inputs)
    with pytest.raises(hw.InputError, match="different inputs"):
        hw.profile(model, inputs[dist.get_rank() :: 2], progress=False)


@case(*(way for way in WAYS if way != "tp"))
def training_goes_on_after_runs_and_refusals(way):
    whole, model = both(way)
    hw.edge_effects(model, INPUTS, metric=hw.logit_diff(5, 6), top=1, progress=False)
    hw.profile(model, INPUTS, layers=[0], progress=False)
    with pytest.raises(hw.InputError), hw.intervene(model, hw.ScaleToken(0, 2.0, dims=[99], layers=1)):
        model(IDS)
    for each in (whole, model):
        optimiser = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(2):
            with hw.watch(each):
                loss = each(IDS, labels=IDS).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
    close(model(IDS).logits, whole(IDS).logits, atol=1e-4)
    reference.assert_same(watched(model, BATCH), watched(whole, BATCH), rtol=1e-3)


@case()
def fsdp_in_mixed_precision():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    whole = tiny("llama")
    model = fsdp2(whole, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    hw.edge_effects(model, INPUTS, metric=hw.logit_diff(5, 6), top=1, progress=False)
    reference.assert_same(
        watched(model, BATCH), watched(whole, BATCH), ["entropy", "connection_energy"], 0.05
    )
    with hw.capture(model) as run:
        model(IDS, labels=IDS).loss.backward()
    assert run.logit_attribution(5, 6).notnull().all()
    assert all(parameter.grad.dtype == torch.float32 for parameter in model.parameters())


@case("Linear", "LlamaRMSNorm")
def fsdp_round_parts_of_a_block_costs_the_transports(kind):
    whole, model = tiny("llama"), tiny("llama")
    for part in list(model.model.layers.modules()):
        if type(part).__name__ == kind:
            torch.distributed.fsdp.fully_shard(part)
    with pytest.warns(hw.HeadwalkWarning, match="FSDP"):
        report = watched(torch.distributed.fsdp.fully_shard(model), BATCH)
    assert "connection_energy" not in report
    reference.assert_matches(report, reference.statistics(whole, INPUTS), reference.SINKS)


@case()
def fsdp_round_torchs_own_layers():
    layer = torch.nn.TransformerEncoderLayer(16, 4, 20, dropout=0.0, batch_first=True)
    whole, states = torch.nn.TransformerEncoder(layer, 2), {"src": torch.randn(2, 12, 16)}
    model = fsdp2(whole)
    reference.assert_same(watched(model, states), watched(whole, states))
    with torch.no_grad(), hw.capture(model) as run:
        model(**states)
    with pytest.raises(hw.NotApplicableError, match="FSDP"):
        _ = run[0].qk


@case()
def a_check_that_fails_in_one_process_fails_in_both():
    _, model = both("tp")
    watched(model, BATCH)
    attention = model.model.layers[0].self_attn
    factors = [1, 2]
    attention.v_proj.register_forward_hook(lambda module, args, output: factors[dist.get_rank()] * output)
    with pytest.warns(hw.HeadwalkWarning, match="values are not"):
        report = watched(model, BATCH)
    assert_same_in_both(report)
    assert report["connection_energy"].isnull().values.tolist() == [True, False]
    factors[1] = torch.nan
    with pytest.raises(hw.InputError, match="non-finite"):
        watched(model, BATCH)


class OwnTrainer:
    """Calls the callbacks as `Trainer` does, which refuses a tensor-parallel model on CPUs."""

    def __init__(self, model, settings, train_dataset, callbacks):
        self.callback_handler = tf.trainer_callback.CallbackHandler(callbacks, model, None, None, None)
        self.settings = settings
        self.batch = tf.default_data_collator(train_dataset)

    def log(self, logs):
        pass

    def train(self):
        handler, state = self.callback_handler, tf.TrainerState()
        arguments = self.settings, state, tf.TrainerControl()
        handler.on_train_begin(*arguments)
        for _ in range(self.settings.max_steps):
            handler.on_step_begin(*arguments)
            handler.model(**self.batch).loss.backward()
            state.global_step += 1
            handler.on_step_end(*arguments)


@case("tp", "fsdp_size")
def the_trainers_monitor(way):
    whole, model = both(way)
    inputs = token_lists(12, 12, 12, 12)
    settings = tf.TrainingArguments(
        str(folder() / "trainer"), max_steps=2, per_device_train_batch_size=2,
        learning_rate=0.0, save_strategy="no", use_cpu=True, disable_tqdm=True, report_to="none",
    )  # fmt: skip
    rows = [{"input_ids": ids, "labels": ids} for ids in inputs]
    trainer = OwnTrainer if way == "tp" else tf.Trainer
    trainer(model, settings, train_dataset=rows, callbacks=[monitor := hw.TrainingMonitor(2)]).train()
    assert monitor.reports[2].protocol["inputs"] == 4
    reference.assert_matches(monitor.reports[2], reference.statistics(whole, inputs), reference.SINKS)


@case()
def other_ways_are_refused():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    by_hand, mixed, mesh = tiny("llama"), loaded(tiny("llama"), tp_plan="auto"), init_device_mesh("cpu", (2,))
    parallelize_module(by_hand.model.layers[0].self_attn, mesh, {"q_proj": ColwiseParallel()})
    torch.distributed.fsdp.fully_shard(mixed.model.norm, mesh=mesh)
    for model, reason in (
        (by_hand, "parallelize_module"),
        (mixed, "together with FSDP"),
        (split_by(tiny("llama"), pp_size=2), "pipeline"),
        (split_by(tiny("gpt_oss"), tp_size=2, ep_size=2), "expert"),
        (split_by(tiny("llama"), tp_plan={"model.norm": "sequence_parallel"}), "sequence_parallel"),
        (split_by(tiny("gptj"), tp_plan={"transformer.h.*.attn.q_proj": "colwise"}), "by hand"),
    ):
        with pytest.raises(hw.UnsupportedModelError, match=reason):
            hw.watch(model)
    styles = tf.distributed.tensor_parallel
    styles.ALL_PARALLEL_STYLES.register("stays_split", styles.ColwiseParallel(use_local_output=False))
    model = split_by(tiny("llama"), tp_plan={"model.layers.*.self_attn.v_proj": "stays_split"})
    with pytest.raises(hw.UnsupportedModelError, match="equal share"):
        watched(model, {"input_ids": IDS, "use_cache": False})
    with pytest.raises(hw.NotApplicableError, match="fully_shard"):
        hw.copying_scores(both("fsdp1")[1])


def main(pattern=""):
    warnings.simplefilter("ignore")
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))
    outcomes = {}
    for name in filter(re.compile(pattern).search, CASES):
        start = time.monotonic()
        try:
            torch.manual_seed(0)
            CASES[name]()
            outcomes[name] = ""
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        if dist.get_rank() == 0:
            print(f"{name}: {time.monotonic() - start:.1f} s", outcomes[name][-3000:], flush=True)
    (folder() / f"outcomes-{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[2:])
