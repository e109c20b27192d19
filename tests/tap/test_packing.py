"""Each document of a packed row is an input of its own."""

import warnings

import numpy as np
import pytest
import reference
import torch
from edit_cases import CASES, random_routing
from edit_reference import assert_close, edited_run
from models import FAMILIES, HOSTS, build, in_host, logits_of, packed, padded, tiny, token_lists
from torch import nn
from transformers import AttentionInterface, DataCollatorWithFlattening

import headwalk as hw

DOCUMENTS = token_lists(12, 5, 26, 11, 7, 25)
ROWS = [DOCUMENTS[:3], DOCUMENTS[3:]]
QUIET = {"progress": False}
EVERY_STATISTIC = [
    *(hw.Sinks(), hw.Walk(), hw.Transport(max_edges=100), hw.Energy(), hw.Contribution(), hw.Norms()),
    *(hw.HeadRoles(), hw.Bounds(), hw.Laplacian(), hw.Sinks(prefix="last_", queries=[-1])),
]


def flattened(documents, **options):
    return DataCollatorWithFlattening(**options)([{"input_ids": ids} for ids in documents])


def watched(model, batch, **options):
    with torch.no_grad(), hw.watch(model, per_input=True, **options) as probe:
        logits_of(model, batch)
    return probe.report()


def assert_same_inputs(a, b):
    assert a.protocol["inputs"] == b.protocol["inputs"] and a.protocol["lengths"] == b.protocol["lengths"]
    for key in b:
        np.testing.assert_allclose(a.per_input(key), b.per_input(key), rtol=1e-4, atol=1e-5, err_msg=key)


@pytest.mark.parametrize(
    "family, attention, host, by",
    [
        *(("llama", "sdpa", host, by) for host in HOSTS for by in ("positions", "mask")),
        ("gpt2", "eager", "transformers", "positions"),
        ("mistral", "sdpa", "transformers", "positions"),
        ("gemma2", "eager", "transformers", "positions"),
        ("gptj", "eager", "transformers", "mask"),
        ("bert", "sdpa", "transformers", "bidirectional mask"),
    ],
)
def test_statistics_match_the_dense_reference(family, attention, host, by):
    model = tiny(family, attention)
    batch = packed(ROWS, by)[0]
    report = watched(in_host(model, host), batch)
    reference.assert_matches(report, reference.statistics(model, DOCUMENTS))


def test_every_statistic_is_as_when_run_apart():
    model, rows = tiny("llama"), [DOCUMENTS[:3], DOCUMENTS[3:5]]
    apart = hw.profile(model, DOCUMENTS[:5], stats=EVERY_STATISTIC, per_input=True, **QUIET)
    assert_same_inputs(watched(model, packed(rows, "mask")[0], stats=EVERY_STATISTIC), apart)


def by_bounds(module, q, k, v, mask, cu_seq_lens_q=None, scaling=None, **others):
    """As flash attention: no mask, and a kernel that reads the documents' bounds itself."""
    document = torch.bucketize(torch.arange(q.shape[2]), cu_seq_lens_q, right=True)
    seen = (document[:, None] == document).tril()
    z = nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=scaling, enable_gqa=True)
    return z.transpose(1, 2), None


def test_a_kernel_that_reads_cumulative_lengths():
    AttentionInterface.register("by_bounds", by_bounds)
    model, documents = tiny("llama", "by_bounds"), DOCUMENTS * 2
    # Longer than the model's context, as packed rows are.
    batch = {**flattened(documents, return_flash_attn_kwargs=True), "use_cache": False}
    reference.assert_matches(watched(model, batch), reference.statistics(tiny("llama"), documents))
    edits, specs = CASES["stacked against the order of sites"]
    with hw.intervene(model, *edits):
        logits = model(**batch).logits[0]
    assert_close(logits[-25:], edited_run(tiny("llama"), documents[-1], specs)[0])


@pytest.mark.parametrize(
    "host, attention", [("transformers", "sdpa"), ("transformers", "eager"), ("bridge", None)]
)
def test_every_edit_acts_in_each_document(host, attention):
    model = tiny("llama", attention)
    hosted, (batch, places) = in_host(model, host), packed([DOCUMENTS[:2], DOCUMENTS[4:5] + token_lists(10)])
    routing, routed = random_routing(hosted)
    for edits, specs in [*CASES.values(), ([routing], routed)]:
        with torch.no_grad(), hw.intervene(hosted, *edits), hw.capture(hosted) as run:
            logits = logits_of(hosted, batch)
        for number in (1, 3):
            ids = batch["input_ids"][places[number]].tolist()
            expected, layers = edited_run(model, ids, specs)
            assert_close(logits[places[number]], expected)
            assert_close(run[1].pattern()[number, :, : len(ids), : len(ids)], layers[1].A)


def test_targets_that_depend_on_the_whole_input_are_as_when_run_apart():
    model, (batch, places) = tiny("llama"), packed(ROWS)
    kernels = hw.graphons(model, DOCUMENTS, order="position", resolution=4, **QUIET)
    for edit in (hw.AblateSink("random", seed=3), hw.ScaleToken("random", 3.0), hw.GraphonAttention(kernels)):
        with torch.no_grad(), hw.intervene(model, edit):
            logits = model(**batch).logits
            for ids, place in zip(DOCUMENTS, places, strict=True):
                assert_close(logits[place], model(torch.tensor([ids])).logits[0])


def test_a_mask_of_queries_is_of_the_packed_batch():
    model, (batch, places) = tiny("llama"), packed(ROWS)
    chosen = torch.zeros_like(batch["input_ids"], dtype=torch.bool)
    for row, span in places:
        chosen[row, span.start + 3] = True
    expected, stats = reference.statistics(model, DOCUMENTS, rows=[3]), [hw.Sinks(queries=chosen)]
    reference.assert_matches(watched(model, batch, stats=stats), expected, reference.SINKS)
    report = hw.profile(model, batch, stats=stats, batch_size=4, per_input=True, **QUIET)
    reference.assert_matches(report, expected, reference.SINKS)


def numbered():
    batch, places = packed([DOCUMENTS[:4], DOCUMENTS[4:]])
    mask = torch.zeros_like(batch["input_ids"])
    for number, place in enumerate(places, 1):
        mask[place] = number
    return {"input_ids": batch["input_ids"], "attention_mask": mask}


@pytest.mark.parametrize(
    "make",
    [
        lambda: flattened(DOCUMENTS),
        lambda: [flattened(row, return_position_ids=False, return_flash_attn_kwargs=True) for row in ROWS],
        lambda: {name: part for name, part in packed(ROWS, "mask")[0].items() if name != "position_ids"},
        numbered,
        lambda: flattened(DOCUMENTS, return_position_ids=False, return_seq_idx=True),
        lambda: [{"input_ids": sum(row, []), "seq_lengths": list(map(len, row))} for row in ROWS],  # noqa: RUF017
    ],
)
def test_profile_runs_each_document_on_its_own(make):
    model = tiny("gpt2")
    report = hw.profile(model, make(), per_input=True, **QUIET)
    assert report.data["input"].values.tolist() == list(range(6))
    reference.assert_matches(report, reference.statistics(model, DOCUMENTS))
    cut = hw.profile(model, make(), max_length=8, **QUIET)
    reference.assert_matches(cut, reference.statistics(model, [ids[:8] for ids in DOCUMENTS]))


@pytest.mark.parametrize(
    "experiment",
    [
        lambda model, inputs, **more: hw.sink_ablation(model, inputs, **more),
        lambda model, inputs, **more: hw.norm_sweep(model, inputs, factors=[4], **more),
        lambda model, inputs, **more: hw.compare(model, hw.AblateSink(), inputs, **more),
        lambda model, inputs, **more: hw.graphons(model, inputs, resolution=3, **more),
    ],
)
def test_experiments_are_as_when_run_apart(experiment):
    model = tiny("llama")
    apart = experiment(model, DOCUMENTS, **QUIET)
    assert_same_inputs(experiment(model, flattened(DOCUMENTS), **QUIET), apart)
    # A batch that only forward= can read stays packed all the way through the model.
    whole = experiment(model, [(packed(ROWS)[0], 0)], forward=lambda model, batch: model(**batch[0]), **QUIET)
    assert_same_inputs(whole, apart)


def test_length_sweep_and_sink_tokens_and_mean_ablation():
    model, inputs = tiny("llama"), (DOCUMENTS, flattened(DOCUMENTS))
    sweeps = [hw.length_sweep(model, each, lengths=[4, 11], per_input=True, **QUIET) for each in inputs]
    assert_same_inputs(*sweeps)
    assert sweeps[1].data["input"].values.tolist() == [0, 2, 3, 5]
    tables = [hw.sink_tokens(model, each, **QUIET) for each in inputs]
    assert len(tables[0]) and tables[0].equals(tables[1])
    logits = []
    for each in inputs:
        with hw.intervene(model, hw.AblateHeads([1], mode="mean", reference=each)):
            logits.append(model(torch.tensor(DOCUMENTS[:1])).logits)
    assert_close(*logits)


def test_documents_that_the_model_lets_meet_are_refused():
    model, batch = tiny("llama"), {**flattened(DOCUMENTS[:3]), "use_cache": True}
    for block in (hw.watch(model), hw.capture(model), hw.intervene(model, hw.AblateSink())):
        with pytest.raises(hw.InputError, match="attend to each other"), block:
            model(**batch)
    assert watched(model, {**batch, "use_cache": False}).protocol["inputs"] == 3
    meeting = torch.ones(1, 1, 43, 43, dtype=torch.bool).tril()
    assert watched(model, {**batch, "attention_mask": meeting}).protocol["inputs"] == 1


def test_what_only_looks_packed_is_one_input():
    model, ids = tiny("llama"), torch.tensor(DOCUMENTS[:1])
    without_sink = torch.ones(1, 1, 12, 12, dtype=torch.bool).tril()
    without_sink[..., 1:, 0] = False
    ones = torch.ones_like(ids)
    for more in (
        {"attention_mask": without_sink},
        {"attention_mask": ones, "position_ids": ones * 0},
        {"attention_mask": ones, "position_ids": torch.tensor([[3, 1, 0, 2, 7, 4, 5, 6, 11, 10, 9, 8]])},
    ):
        with warnings.catch_warnings(action="error"):
            assert watched(model, {"input_ids": ids, **more}).protocol["inputs"] == 1
            assert hw.profile(model, {"input_ids": ids, **more}, **QUIET).protocol["inputs"] == 1
    with warnings.catch_warnings(action="error"):
        assert watched(model, padded(token_lists(12, 20), "left")).protocol["inputs"] == 2


def test_decoding_from_a_packed_row_is_refused():
    model, batch = tiny("llama"), {**packed(ROWS, "mask")[0], "use_cache": True}
    for block in (hw.watch(model), hw.intervene(model, hw.AblateSink())):
        with pytest.raises(hw.UnsupportedModelError, match="packed documents"), block:
            model(torch.tensor([[5], [6]]), past_key_values=model(**batch).past_key_values)


def test_training_on_packed_rows_keeps_its_gradients():
    model, batch = tiny("llama").train(), {**flattened(DOCUMENTS), "use_cache": False}
    model.gradient_checkpointing_enable()
    with hw.intervene(model, hw.AblateSink("sink")), hw.watch(model) as probe:
        model(**batch).loss.backward()
        together = model.model.layers[0].self_attn.q_proj.weight.grad.clone()
        assert probe.report().protocol["inputs"] == 6
        model.zero_grad()
        apart = padded(DOCUMENTS)
        model(
            **apart, labels=apart["input_ids"].masked_fill(apart["attention_mask"] == 0, -100)
        ).loss.backward()
    assert_close(together, model.model.layers[0].self_attn.q_proj.weight.grad)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x, document, position_ids=None):
        return self.layers(x, document[:, None] != document)


def test_a_torch_model_given_a_mask_of_documents():
    model, x, document = Encoder(), 3 * torch.randn(1, 20, 8), torch.tensor([0] * 8 + [1] * 12)
    reports, outputs = [], []
    for calls in ([(x, document[:, None] != document)], [(x[:, :8],), (x[:, 8:],)]):
        with (
            hw.watch(model.layers, per_input=True) as probe,
            hw.intervene(model.layers, hw.ScaleToken(1, 2.0)),
        ):
            outputs.append(torch.cat([model.layers(*arguments) for arguments in calls], 1))
        reports.append(probe.report())
    assert_same_inputs(*reports)
    assert_close(*outputs)
    with pytest.raises(hw.InputError, match="pass that mask to the model"), hw.watch(model):
        model(x, document)
    with hw.watch(model) as probe:
        model(x, document, position_ids=torch.arange(20)[None])
        with pytest.warns(hw.HeadwalkWarning, match="equal windows"):
            model(x, torch.arange(20) // 8)
    assert probe.report().protocol["inputs"] == 2


@pytest.mark.parametrize("pad, pad_positions", [(0, [0] * 7), (9, [1] * 7), (0, range(7)), (9, [0] * 7)])
def test_the_padding_of_packed_rows_never_counts(pad, pad_positions):
    model, documents = tiny("gpt2"), token_lists(16, 16, 12, 13)
    batch, expected = packed([documents[:2], documents[2:]])[0], reference.statistics(model, documents)
    batch["input_ids"][1, 25:], batch["position_ids"][1, 25:] = pad, torch.tensor(pad_positions)
    mask = packed([documents[:2], documents[2:]], "mask")[0]["attention_mask"]
    mask.diagonal(dim1=2, dim2=3).zero_()
    for given in (batch, {**batch, "attention_mask": mask}):
        with warnings.catch_warnings(action="error"):
            reference.assert_matches(watched(model, given), expected)
            reference.assert_matches(hw.profile(model, given, per_input=True, **QUIET), expected)


def test_padding_that_nothing_cuts_off_is_refused_or_masked():
    model, documents = tiny("gpt2"), token_lists(16, 16, 12, 13)
    batch = packed([documents[:2], documents[2:]])[0]
    batch["position_ids"][1, 25:] = torch.arange(13, 20)
    with pytest.raises(hw.InputError, match="pads would count as text"):
        watched(model, batch)
    reference.assert_matches(hw.profile(model, batch, **QUIET), reference.statistics(model, documents))
    marked = hw.profile(model, {**batch, "attention_mask": batch["input_ids"] != 0}, **QUIET)
    reference.assert_matches(marked, reference.statistics(model, documents))


def test_a_model_whose_positions_do_not_start_at_zero():
    model = build("RobertaModel", **FAMILIES["bert"][1])
    apart = hw.profile(model, DOCUMENTS, per_input=True, **QUIET)
    assert_same_inputs(hw.profile(model, flattened(DOCUMENTS), per_input=True, **QUIET), apart)
