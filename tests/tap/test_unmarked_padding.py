"""Padding that a call does not mark, or marks only in a pairwise mask, never passes for text."""

import warnings
from functools import partial

import pytest
import reference
import torch
import transformers as tf
import written_models as written
from edit_reference import assert_close
from models import (
    HOSTS,
    VOCAB,
    build,
    in_host,
    logits_of,
    padded,
    tiny,
    tiny_tokenizer,
    token_lists,
    traced,
    words,
)
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GATConv

import headwalk as hw

TEXTS = token_lists(14, 9, 13)
EOS = 2
BLOCKS = {"watch": hw.watch, "capture": hw.capture, "intervene": lambda m: hw.intervene(m, hw.AblateSink())}


def watched(model, *args, stats=None, **kwargs):
    probe = hw.watch(model, stats=stats, per_input=True)
    with torch.no_grad(), warnings.catch_warnings(action="error"), probe:
        model(*args, **kwargs)
    return probe.report()


def lengths_in(report):
    return report.protocol["lengths"]["total"]


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
@pytest.mark.parametrize("host", HOSTS)
def test_padded_ids_without_a_mask_are_refused(host, block):
    model, text = in_host(tiny("llama"), host), TEXTS[1]
    ragged = padded(TEXTS)["input_ids"].tolist()
    for rows in (ragged, [[*text, 0]], [[0, 0, *text]], [[*text, 0, 0]] * 2):
        ids = torch.tensor(rows)
        with pytest.raises(hw.InputError, match="no attention_mask"), block(model):
            logits_of(model, {"input_ids": ids})
        with block(model):
            logits_of(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})


def test_the_mask_that_nnsight_makes_up_overrules_nothing():
    model, batch = traced(tiny("llama")), padded(TEXTS)
    with pytest.raises(hw.InputError, match="no attention_mask"), hw.watch(model):
        logits_of(model, {"input_ids": batch["input_ids"]})
    with hw.watch(model) as probe:
        logits_of(model, {"input_ids": batch["input_ids"], "attention_mask": torch.ones(3, 14).long()})
        with model.trace([words(text) for text in TEXTS]):
            model.output.save()
    assert lengths_in(probe.report()) == 42 + 36


def test_a_mask_decides_whether_pads_are_text():
    model, rows = tiny("llama"), [[*TEXTS[1], 0, 0]]
    ids = torch.tensor(rows)
    reference.assert_matches(watched(model, ids, ids != 0), reference.statistics(model, [TEXTS[1]]))
    reference.assert_matches(watched(model, ids, torch.ones_like(ids)), reference.statistics(model, rows))


def test_one_eos_at_either_end_is_text_and_a_run_is_padding():
    model = tiny("gpt2", pad_token_id=None, bos_token_id=EOS, eos_token_id=EOS)
    rows = [[EOS, *TEXTS[1], EOS], [EOS, *TEXTS[1], 7], [EOS] * 11]
    reference.assert_matches(watched(model, torch.tensor(rows)), reference.statistics(model, rows))
    for row in ([*TEXTS[1], EOS, EOS], [EOS, EOS, *TEXTS[1]]):
        with pytest.raises(hw.InputError, match="no attention_mask"):
            watched(model, torch.tensor([row]))


def test_a_pad_token_that_only_the_tokenizer_names(tmp_path):
    model = tiny("llama", pad_token_id=None)
    tiny_tokenizer().save_pretrained(tmp_path)
    model.name_or_path = str(tmp_path)
    with pytest.raises(hw.InputError, match="no attention_mask"):
        watched(model, padded(TEXTS)["input_ids"])
    assert lengths_in(watched(model, torch.tensor([[*TEXTS[1], 7, 7]]))) == 11


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_mask_that_generate_makes_up_overrules_nothing(cache):
    model = tiny("llama", pad_token_id=EOS, eos_token_id=EOS)
    ids, options = torch.tensor([[EOS, EOS, *TEXTS[1]]]), dict(max_new_tokens=2, cache_implementation=cache)
    with pytest.raises(hw.InputError, match="no attention_mask"), hw.watch(model):
        model.generate(ids, **options)
    with hw.watch(model) as probe:
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    assert lengths_in(probe.report()) == 12
    # With a pad token of its own, generate masks the padding itself.
    with hw.watch(model := tiny("llama")) as probe:
        model.generate(torch.tensor([[0, 0, *TEXTS[1]]]), **options)
    assert lengths_in(probe.report()) == 10


def test_a_decoders_padding_shows_in_its_labels():
    model, source, target = tiny("t5"), torch.tensor(token_lists(11, 11, 11)), padded(TEXTS)
    labels = target["input_ids"].masked_fill(target["attention_mask"] == 0, -100)
    shifted = model.prepare_decoder_input_ids_from_labels(labels)
    watch = partial(watched, model, source, stats=hw.Sinks())
    expected = watch(labels=labels, decoder_attention_mask=target["attention_mask"])
    batch = {"input_ids": source, "labels": labels, "decoder_input_ids": shifted}
    for report in (
        watch(labels=labels),
        hw.profile(model, batch, stats=hw.Sinks(), per_input=True, progress=False),
    ):
        assert_close(*(torch.tensor(r.per_input("entropy").values) for r in (report, expected)))
    with pytest.raises(hw.InputError, match="no decoder_attention_mask"):
        watch(decoder_input_ids=shifted)


def test_a_hand_written_model_names_its_pad_token_in_its_embedding():
    model, batch = written.Small(), padded(TEXTS)
    model.words.padding_idx = 0
    with pytest.raises(hw.InputError, match="pad tokens"):
        watched(model, batch["input_ids"])
    report = watched(model, batch["input_ids"], batch["attention_mask"].bool())
    reference.assert_matches(report, written.statistics(model, TEXTS))
    assert lengths_in(watched(model, batch["input_ids"], torch.ones(3, 14).bool())) == 42


def pairwise(real, padding_reads, is_causal):
    """The ways in which people keep a pad's row from being empty."""
    slots = real.shape[1]
    band = written.causal(slots) if is_causal else torch.ones(slots, slots).bool()
    text, is_pad, own = band & real[:, None], ~real[:, :, None], torch.eye(slots).bool()
    of_pads = {"padding": band & ~real[:, None], "itself": own, "text and itself": text | own, "all": is_pad}
    return torch.where(is_pad, of_pads[padding_reads], text)[:, None]


class Masked(written.Small):
    def __init__(self, style):
        super().__init__()
        for cell in self.cells:
            cell.mixer.mix = style

    def forward(self, idx, mask=None):
        return self.encode(idx, mask)


def fused(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def spelled_out(q, k, v, mask):
    return (q @ k.mT / written.SIZE**0.5).masked_fill(~mask, -1e9).softmax(-1) @ v


WAYS = ["padding", "itself", "text and itself", "all"]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("style", [fused, spelled_out])
def test_a_hand_written_mask_that_lets_padding_read_padding(style, side):
    model, batch = Masked(style), padded(TEXTS, side)
    ids, real = batch["input_ids"], batch["attention_mask"].bool()
    expected = written.statistics(written.Small(), TEXTS)
    for way in WAYS:
        mask = pairwise(real, way, is_causal=True)
        reference.assert_matches(watched(model, ids, mask), expected)
        with hw.capture(model) as run:
            model(ids, mask)
        assert (run[0].key_positions >= 0).tolist() == real.tolist()
        for edit in (hw.Knockout(-1, 0), hw.ScaleToken(0, 3.0)):
            with hw.intervene(model, edit):
                alone = model(torch.tensor(TEXTS[1:2]), written.causal(9)[None, None])
                assert_close(model(ids, mask)[1, real[1]], alone[0])
    assert lengths_in(watched(model, ids, written.causal(14).expand(3, 1, 14, 14))) == 42


@pytest.mark.parametrize("side", ["right", "left"])
def test_the_same_masks_on_bert(side):
    model, batch = tiny("bert"), padded(TEXTS, side)
    expected = reference.statistics(model, TEXTS)
    for way in WAYS:
        mask = pairwise(batch["attention_mask"].bool(), way, is_causal=False)
        reference.assert_matches(watched(model, **{**batch, "attention_mask": mask}), expected)


def test_the_same_masks_on_vectors_in_torchs_encoder():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    real = padded(TEXTS)["attention_mask"].bool()
    x = 3 * torch.randn(3, 14, 8) * real[..., None]
    expected = watched(model, x, src_key_padding_mask=~real)
    for way in WAYS:
        report = watched(model, x, ~pairwise(real, way, is_causal=False)[:, 0].repeat_interleave(2, 0))
        assert lengths_in(report) == 36
        assert_close(*(torch.tensor(r.per_input("entropy").values) for r in (report, expected)))


@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
@pytest.mark.parametrize("host", ["transformers", "nnsight"])
def test_left_padding_that_shifts_absolute_positions_is_refused(host, block):
    model, batch = in_host(tiny("gpt2"), host), padded(TEXTS, "left")
    with pytest.raises(hw.InputError, match="padded on the left"), block(model):
        logits_of(model, {name: batch[name] for name in ("input_ids", "attention_mask")})
    with block(model):
        logits_of(model, batch)


def test_left_padding_is_measured_where_the_positions_are_right():
    batch = padded(TEXTS, "left")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    for family, host in (
        ("opt", "transformers"),
        ("opt", "bridge"),
        ("llama", "transformers"),
        ("gpt2", "bridge"),
    ):
        model = tiny(family)
        with hw.watch(hosted := in_host(model, host), per_input=True) as probe:
            hosted(ids, attention_mask=mask)
        reference.assert_matches(probe.report(), reference.statistics(model, TEXTS))
    reference.assert_matches(watched(model, **batch), reference.statistics(model, TEXTS))
    with pytest.raises(hw.InputError, match="padded on the left"), hw.watch(model):
        cache = model(**batch).past_key_values
        model(ids[:, -1:], attention_mask=F.pad(mask, (0, 1), value=1), past_key_values=cache)
    sizes = dict(vocab_size=VOCAB, d_model=16, decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=8)
    with pytest.raises(hw.InputError, match="padded on the left"):
        watched(build("BartForCausalLM", **sizes), ids, mask)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_refused_batch_does_not_end_a_monitored_training_run(tmp_path):
    def collate(rows):
        ids = padded([row["input_ids"] for row in rows])["input_ids"]
        return {"input_ids": ids, "labels": ids}

    arguments = tf.TrainingArguments(
        str(tmp_path), max_steps=2, save_strategy="no", use_cpu=True, report_to="none"
    )
    rows, monitor = [{"input_ids": text} for text in TEXTS], hw.TrainingMonitor(every=1)
    with pytest.warns(hw.HeadwalkWarning, match="training goes on.*no attention_mask"):
        tf.Trainer(tiny("llama"), arguments, collate, rows, callbacks=[monitor]).train()
    assert monitor.reports == {1: None, 2: None}


class Graphs(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = GATConv(4, 4)

    def forward(self, x, edge_index, batch=None):
        return self.conv(x, edge_index)


def test_a_batch_of_graphs_needs_its_batch_vector():
    torch.manual_seed(0)
    ring = torch.stack([torch.arange(5), torch.arange(5).roll(1)])
    model, batch = Graphs(), Batch.from_data_list([Data(torch.randn(5, 4), ring) for _ in range(3)])
    for block in BLOCKS["watch"], BLOCKS["capture"], lambda m: hw.intervene(m, hw.Temperature(2)):
        with pytest.raises(hw.InputError, match="no batch vector"), block(model):
            model(batch.x, batch.edge_index)

    def inputs(*arguments):
        with warnings.catch_warnings(action="error"), hw.watch(model, stats=hw.Walk()) as probe:
            model(batch.x, *arguments)
        return probe.report().protocol["inputs"]

    assert inputs(batch.edge_index, batch.batch) == 3
    assert inputs(batch.edge_index, 0 * batch.batch) == 1
    # One graph's components, in no order.
    assert inputs(torch.arange(15).view(5, 3).T.flatten()[batch.edge_index]) == 1
