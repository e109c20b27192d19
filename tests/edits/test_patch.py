import copy

import pytest
import torch
from circuit_cases import INPUTS, PATCHES, SOURCES, assert_patches_match, captured
from circuit_reference import SITES
from edit_cases import Boost, Flatten, spec
from edit_reference import assert_close, edited_run
from graph_models import Net, dense_run, random_graphs
from models import HOSTS, bridge, build, in_host, logits_of, packed, padded, tiny, token_lists
from reference import SINKS, assert_matches, stack_statistics

import headwalk as hw
from headwalk.hosts import find_host

pytestmark = pytest.mark.usefixtures("no_gradients")
BATCH, SOURCE = padded(INPUTS, "left"), padded(SOURCES, "left")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def patched(model, batch, *edits):
    with hw.intervene(model, *edits):
        return logits_of(model, batch)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_every_site_matches_in_every_host(family, host):
    model = tiny(family)
    hosted = in_host(model, host)
    for case in PATCHES:
        assert_patches_match(model, hosted, case)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "qwen3", "mistral"])
def test_caps_learned_sinks_norms_and_windows(family):
    model = tiny(family)
    for case in ("sites that overlap", "q and k under other edits", "a pattern between other edits"):
        assert_patches_match(model, model, case)
    assert_patches_match(model, bridge(model), "sites that overlap")


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_patch_from_the_same_run_changes_no_bit(host, dtype):
    hosted, real = in_host(tiny("llama").to(dtype), host), BATCH["attention_mask"] == 1
    source, plain = captured(hosted, BATCH), logits_of(hosted, BATCH)
    for site in SITES:
        for where in ({}, {"heads": [1], "queries": [2, -1]}):
            found = patched(hosted, BATCH, hw.Patch(source, site, **where))
            if host == "bridge" and site == "pattern":
                # The source's pattern is computed again from its q and k.
                assert_close(found[real], plain[real], 1e-5 if dtype == torch.float32 else 0.03)
            else:
                assert torch.equal(found[real], plain[real]), (site, where)


@pytest.mark.parametrize(
    "family", ["llama", "bloom", "falcon_alibi", "falcon", "gptj", "deepseek", "qwen3_5", "bert"]
)
def test_sites_combine_in_any_family(family):
    model, batch = tiny(family), padded(INPUTS)
    source, real = captured(model, padded(SOURCES)), batch["attention_mask"] == 1
    for where in ({"heads": [1, 2]}, {"queries": [1, -1]}):
        z, pattern, v, q, k = (hw.Patch(source, site, **where) for site in SITES)
        by_pattern = patched(model, batch, pattern)[real]
        assert (by_pattern - logits_of(model, batch)[real]).abs().max() > 0.01
        assert_close(patched(model, batch, k, q)[real], by_pattern)
        assert_close(patched(model, batch, v, pattern)[real], patched(model, batch, z)[real])


def test_every_layer_of_an_encoder_decoder():
    model, decoder = tiny("t5"), {"decoder_input_ids": torch.tensor(token_lists(4, 4))}
    batch, theirs = ({**padded(ids, side), **decoder} for ids, side in ((INPUTS, "right"), (SOURCES, "left")))
    del batch["position_ids"], theirs["position_ids"]
    source = captured(model, theirs)
    z, pattern, v, q, k = (hw.Patch(source, site, heads=[0, 2]) for site in SITES)
    assert_close(patched(model, batch, q, k, v), patched(model, batch, z))
    assert_close(patched(model, batch, pattern, v), patched(model, batch, z))


def test_scores_that_are_not_the_scaled_product_refuse_q_and_k():
    sizes = dict(
        vocab_size=61, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=40
    )
    model = build(
        "DebertaV2ForMaskedLM", "eager", **sizes, relative_attention=True, pos_att_type=["c2p", "p2c"]
    )
    source, batch = captured(model, padded(SOURCES)), padded(INPUTS)
    with pytest.raises(hw.NotApplicableError, match=r"Layer 0's q cannot be patched.*Patch 'pattern'"):
        patched(model, batch, hw.Patch(source, "q"))
    both = patched(model, batch, hw.Patch(source, "pattern"), hw.Patch(source, "v"))
    assert_close(both[0], patched(model, batch, hw.Patch(source))[0])


@pytest.mark.parametrize("site", SITES)
def test_packed_rows_on_either_side(site):
    model, (batch, places) = tiny("llama"), packed([INPUTS])
    where = {"heads": [1, 2], "queries": slice(1, None)}
    expected = patched(model, padded(INPUTS), hw.Patch(captured(model, SOURCE), site, **where))
    for source in (captured(model, SOURCE), captured(model, packed([SOURCES])[0])):
        with hw.watch(model, stats=hw.Sinks()) as probe:
            found = patched(model, batch, hw.Patch(source, site, **where))
        for row, place in enumerate(places):
            assert_close(found[place], expected[row, : len(INPUTS[row])])
    patches = ([spec("patch", site=site, source=edited_run(model, ids, [])[1], **where)] for ids in SOURCES)
    runs = [edited_run(model, ids, specs)[1] for ids, specs in zip(INPUTS, patches, strict=True)]
    assert_matches(
        probe.report(), stack_statistics([[layer.dense() for layer in run] for run in runs]), SINKS
    )


@pytest.mark.parametrize("site", SITES)
def test_profile_follows_the_sources_through_its_batches(site):
    model = tiny("llama")
    edit, stats = (
        hw.Patch(captured(model, SOURCE), site, heads=[1]),
        [hw.Sinks(), hw.Sinks(prefix="last_", queries=-1)],
    )
    with hw.intervene(model, edit):
        report = hw.profile(model, INPUTS, stats=stats, batch_size=1, progress=False)
    patches = ([spec("patch", site=site, source=edited_run(model, ids, [])[1], heads=[1])] for ids in SOURCES)
    runs = [
        [layer.dense() for layer in edited_run(model, *pair)[1]] for pair in zip(INPUTS, patches, strict=True)
    ]
    assert_matches(report, stack_statistics(runs), SINKS)
    assert_matches(report, stack_statistics(runs, rows=[-1]), SINKS, prefix="last_")
    assert report.protocol["edits"][0].startswith("Patch(<capture ")


@pytest.mark.parametrize("site", SITES)
def test_generation_patches_the_prompts_rows_cached_or_not(site):
    model = tiny("llama")
    prompt = {name: BATCH[name] for name in ("input_ids", "attention_mask")}
    options = dict(max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    edit = hw.Patch(captured(model, padded(SOURCES)), site, heads=[0, 3])
    with hw.intervene(model, edit):
        cached, uncached, static = (
            torch.stack(model.generate(**prompt, **how, **options).logits)
            for how in ({}, {"use_cache": False}, {"cache_implementation": "static"})
        )
    assert_close(cached[0], patched(model, BATCH, edit)[:, -1])
    assert_close(uncached, cached)
    assert_close(static, cached)


def test_a_source_that_was_itself_edited():
    model = tiny("llama")
    for edits in (
        [hw.Knockout(None, 1), hw.Temperature(0.5)],
        [Boost(2.0), Flatten()],
        [hw.AblateHeads([1], queries=-1)],
    ):
        with hw.intervene(model, edits):
            source, expected = captured(model, padded(INPUTS)), logits_of(model, BATCH)[0]
        assert_close(patched(model, BATCH, hw.Patch(source))[0], expected)
        if not isinstance(edits[0], hw.AblateHeads):
            assert_close(patched(model, BATCH, hw.Patch(source, "pattern"))[0], expected)


def test_later_edits_of_values_act_on_the_patched_ones():
    model = tiny("llama")

    class Double(hw.Edit):
        def values(self, values, tile):
            return 2 * values

    source = captured(model, SOURCE)
    rows, everywhere = (
        [hw.Patch(source, "v", queries=q) for q in qs] for qs in (([0, 1], slice(2, None)), [None])
    )
    assert_close(patched(model, BATCH, *rows, Double())[0], patched(model, BATCH, *everywhere, Double())[0])
    assert_close(patched(model, BATCH, Double(), *rows)[0], patched(model, BATCH, *everywhere)[0])


def test_the_hosts_own_hooks_see_the_patch_and_act_after_it():
    hosted, (ids, theirs) = bridge(tiny("llama")), (torch.tensor(side[:1]) for side in (INPUTS, SOURCES))
    with hw.capture(hosted) as source:
        _, clean = hosted.run_with_cache(theirs)
    with hw.intervene(hosted, hw.Patch(source, "q", layers=1), hw.Patch(source, "k", layers=1)):
        assert_close(hosted.run_with_cache(ids)[1]["pattern", 1], clean["pattern", 1])

    def halved(z, hook):
        return z / 2

    with hw.intervene(hosted, hw.Patch(source, layers=1)):
        both = hosted.run_with_hooks(ids, fwd_hooks=[("blocks.1.attn.hook_z", halved)])
    by_hook = hosted.run_with_hooks(
        ids, fwd_hooks=[("blocks.1.attn.hook_z", lambda z, hook: clean["z", 1] / 2)]
    )
    assert_close(both, by_hook)


def test_gradients_reach_both_runs():
    model = tiny("llama")
    with torch.enable_grad():
        for site in SITES:
            with hw.capture(model, grad=True) as source:
                logits_of(model, SOURCE)
            logit = patched(model, BATCH, hw.Patch(source, site, heads=[1], queries=[3, -1]))[0, -1, 5]
            (found,) = torch.autograd.grad(logit, model.model.embed_tokens.weight)
            assert found[[token for token in SOURCES[0] if token not in INPUTS[0]]].abs().sum() > 0
            assert found.isfinite().all() and not found[0].any()


@pytest.mark.parametrize("kind", ["gat", "gatv2", "transformer_edges", "gps", "own_dense", "own_sparse"])
def test_graph_layers(kind):
    net, (graph,) = Net(kind), random_graphs(7)
    twin = copy.copy(graph)
    twin.x = graph.x.flip(0)
    with hw.capture(net) as source:
        net(twin.x, twin.edge_index, twin.edge_attr)
    for site in SITES[:3]:
        where = {"heads": [1, 2], "queries": [0, 4]}
        with hw.intervene(net, hw.Knockout(None, 1), hw.Patch(source, site, **where)):
            found = net(graph.x, graph.edge_index, graph.edge_attr)
        specs = [
            spec("renormalize", keys=[1]),
            spec("patch", site=site, source=dense_run(net, twin)[1], **where),
        ]
        assert_close(found, dense_run(net, graph, specs)[0])
    if kind == "gat":
        with (
            pytest.raises(hw.NotApplicableError, match="other edges"),
            hw.intervene(net, hw.Patch(source, "pattern")),
        ):
            net(graph.x, graph.edge_index[:, 1:], graph.edge_attr[1:])


def test_refusals_name_their_cause_and_their_way_out_works():
    model = tiny("llama")
    source = captured(model, SOURCE)
    with pytest.raises(hw.InputError, match="Input 1 has 6 tokens, but its source has 5"):
        patched(model, padded(token_lists(9, 6)), hw.Patch(source))
    with pytest.raises(hw.InputError, match=r"holds 2 inputs, but there are 3 rows.*select"):
        patched(model, three := padded(token_lists(9, 5, 9)), hw.Patch(source))
    patched(model, three, hw.Patch(source.select(batch=[0, 1, 0])))
    for other in (tiny("llama", seed=1), tiny("gpt2")):
        with pytest.raises(hw.InputError, match="captured from another model"):
            hw.intervene(other, hw.Patch(source))
    assert_close(*(patched(twin, BATCH, hw.Patch(source)) for twin in (model, copy.deepcopy(model))))
    with pytest.raises(hw.InputError, match=r"holds layers \[1\], not \[0\]"):
        hw.intervene(model, hw.Patch(source[1:], heads=[(0, 1)]))
    assert torch.equal(
        patched(model, BATCH, hw.Patch(source[1])), patched(model, BATCH, hw.Patch(source, layers=1))
    )
    with pytest.raises(hw.InputError, match=r"hw\.capture, not a Tensor"):
        hw.Patch(SOURCE["input_ids"])
    with hw.capture(model) as steps:
        model.generate(SOURCE["input_ids"][:1], max_new_tokens=2)
    with pytest.raises(hw.InputError, match=r"ran 2 times.*run\.calls\[i\]"):
        hw.Patch(steps)
    with pytest.raises(hw.InputError, match=r"decoding step.*calls\[0\]"):
        hw.Patch(steps.calls[1])
    patched(model, padded(INPUTS[:1]), hw.Patch(steps.calls[0]))
    # One model may take each checkpoint's weights in turn.
    model.load_state_dict(tiny("llama", seed=1).state_dict())
    patched(model, BATCH, hw.Patch(source))


@pytest.mark.parametrize("site", ["q", "k"])
@pytest.mark.parametrize("family", ["llama", "gptj", "falcon"])
def test_q_and_k_need_the_positions_that_rotated_them(family, site, tmp_path):
    model, alone = tiny(family), padded(INPUTS[1:])
    shifted = {name: BATCH[name] for name in ("input_ids", "attention_mask")}
    source, plain = captured(model, shifted), logits_of(model, alone)
    source.save(tmp_path / "source.safetensors")
    for held in (source, hw.load_capture(tmp_path / "source.safetensors")):
        with pytest.raises(
            hw.NotApplicableError, match=r"token 0 ran at position 0 here but at 4.*position_ids="
        ):
            patched(model, alone, hw.Patch(held.select(batch=1), site))
    with (
        pytest.raises(hw.NotApplicableError, match="rotates q and k"),
        hw.intervene(model, hw.Patch(source, site)),
    ):
        model.generate(**shifted, max_new_tokens=2)
    assert_close(patched(model, alone, hw.Patch(source.select(batch=1), "pattern")), plain)
    assert_close(patched(model, alone, hw.Patch(captured(model, BATCH).select(batch=1), site)), plain)
    assert_close(patched(model, shifted, hw.Patch(source, site))[1, 4:], plain[0])


@pytest.mark.parametrize("site", SITES)
def test_patches_and_readouts_under_autocast(site):
    model, real = tiny("llama"), BATCH["attention_mask"] == 1

    def run():
        with (
            hw.intervene(model, hw.Patch(captured(model, SOURCE), site, heads=[1, 2])),
            hw.capture(model) as found,
        ):
            logits = logits_of(model, BATCH)
        return (
            logits[real].float(),
            torch.tensor(found.logit_attribution(7, 11).values),
            found[0].write(-1, head=1),
        )

    expected = run()
    with torch.autocast("cpu", torch.bfloat16):
        for found, wanted in zip(run(), expected, strict=True):
            assert (found - wanted).norm() < 0.05 * wanted.norm()


def test_a_patch_without_a_source_is_refused_until_it_is_given_one():
    model, edit = tiny("llama"), hw.Patch(site="v", heads=[(1, 2)])
    with pytest.raises(hw.InputError, match=r"Patch\(site='v', heads=\[\(1, 2\)\]\) has no source.*sources="):
        hw.intervene(model, edit)
    host = find_host(model)
    assert [sublayer.layer for sublayer in edit._source_sublayers(host)] == [1]
    with hw.capture(model) as source:
        model(**SOURCE)
    given = edit._with_source(source)
    assert given == hw.Patch(source, "v", heads=[(1, 2)]) and edit.source is None
    assert given._source_sublayers(host) == [] and given._with_source(source[1]) is given
    assert torch.equal(
        patched(model, BATCH, given), patched(model, BATCH, hw.Patch(source, "v", heads="1.2"))
    )


def test_a_source_of_one_batchs_size_is_not_reused_for_the_next_batch():
    model, inputs = tiny("gpt2"), token_lists(6, 6, 6, 6)
    source = captured(model, padded(token_lists(6, 6, seed=1)))
    with pytest.raises(hw.InputError, match="The source holds 2 inputs, but there are 4"):
        hw.evaluate(model, inputs, {"patch": hw.Patch(source)}, batch_size=2, progress=False)
    repeated = {"patch": hw.Patch(source.select(batch=[0, 1, 0, 1]))}
    in_twos, at_once = (
        hw.evaluate(model, inputs, repeated, batch_size=size, progress=False).per_input("effect")
        for size in (2, 4)
    )
    assert_close(torch.tensor(in_twos.values), at_once.values)
