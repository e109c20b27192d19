from contextlib import nullcontext

import numpy as np
import pytest
import reference
import torch
import transformers as tf
from media import RATE, SIZES, clip, clips, image_processor, llava, pictures, pixels, wav2vec2
from models import TEMPLATE, VOCAB, attachments, build, tiny, tiny_tokenizer, token_lists, words
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import processors

import headwalk as hw

IDS = token_lists(5, 14, 8)
TEXTS, IMAGES = [words(ids) for ids in IDS], pictures(2)
pytestmark = pytest.mark.filterwarnings("ignore:Some inputs reach")


def framing_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer, model_input_names=names, **tokenizer.special_tokens_map
    )


def bert(class_name, **config):
    return build(class_name, vocab_size=VOCAB, max_position_embeddings=64, **SIZES, **config)


def saved(model, folder):
    model.save_pretrained(folder)
    framing_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def embedder(tmp_path):
    return SentenceTransformer(saved(bert("BertModel"), tmp_path), device="cpu")


def assert_profile_is_the_call(holder, inputs, call, **options):
    with torch.no_grad(), hw.watch(holder) as probe:
        call(inputs)
    report = hw.profile(holder, inputs, progress=False, **options)
    assert report.protocol["lengths"] == probe.report().protocol["lengths"]
    reference.assert_same(report, probe.report())
    return report


def test_a_sentence_transformer_is_profiled_as_it_encodes(embedder):
    embedder.max_seq_length, embedder.prompts, embedder.default_prompt_name = 12, {"query": "w9 "}, "query"
    with pytest.warns(hw.HeadwalkWarning, match="SentenceTransformer's own limit of 12 tokens"):
        report = assert_profile_is_the_call(embedder, TEXTS, embedder.encode, per_input=True)
    expected = reference.statistics(embedder[0].model, [[1, 9, *ids[:9], 2] for ids in IDS])
    reference.assert_matches(report, expected)
    assert (report.protocol["max_length"], report.protocol["bos"]) == (12, True)
    shorter = hw.profile(embedder, TEXTS, max_length=6, bos=False, progress=False)
    reference.assert_matches(
        shorter, reference.statistics(embedder[0].model, [[9, *ids[:4], 2] for ids in IDS])
    )


def test_encode_is_captured_and_edited(embedder):
    before, clean = attachments(embedder), embedder.encode(TEXTS)
    with hw.capture(embedder) as run:
        embedder.encode(TEXTS[:1])
    dense = reference.dense_layers(embedder[0].model, [1, *IDS[0], 2])
    np.testing.assert_allclose(run[1].pattern()[0], dense[1].A, atol=1e-5)
    with hw.intervene(embedder, hw.AblateHeads([(1, 2)])):
        edited = embedder.encode(TEXTS)
    assert attachments(embedder) == before and not np.allclose(edited, clean, atol=1e-3)
    embedder[0].model.encoder.layer[1].attention.output.dense.weight.data[:, 16:24] = 0
    np.testing.assert_allclose(edited, embedder.encode(TEXTS), atol=1e-5)


def test_an_experiments_metric_reads_the_sentence_embedding(embedder):
    seen = []

    def metric(output, batch):
        seen.append(output["sentence_embedding"])
        return seen[-1][:, 0]

    hw.sink_ablation(embedder, TEXTS, metric=metric, progress=False)
    np.testing.assert_allclose(seen[0], embedder.encode(TEXTS), atol=1e-5)


def test_a_cross_encoder_reads_pairs(tmp_path):
    ranker = CrossEncoder(saved(bert("BertForSequenceClassification", num_labels=1), tmp_path), max_length=16)
    pairs = [(TEXTS[0], TEXTS[1]), [TEXTS[2], TEXTS[0]], ("w4", "w5")]
    assert assert_profile_is_the_call(ranker, pairs, ranker.predict).protocol["inputs"] == 3
    assert assert_profile_is_the_call(ranker, pairs[0], ranker.predict).protocol["inputs"] == 1
    cut = hw.profile(ranker, pairs[:2], max_length=12, progress=False)
    assert cut.protocol["lengths"]["min"] == 12
    sweep = hw.length_sweep(ranker, pairs[:2], lengths=[12], progress=False)
    np.testing.assert_allclose(sweep["entropy"].sel(length=12), cut["entropy"], rtol=1e-5)


def test_a_text_pipeline_is_profiled_with_its_own_settings():
    model, tokenizer = bert("BertForSequenceClassification"), framing_tokenizer()
    pipe = tf.pipeline("text-classification", model, tokenizer=tokenizer, truncation=True, max_length=12)
    report = assert_profile_is_the_call(pipe, TEXTS, pipe, per_input=True)
    reference.assert_matches(report, reference.statistics(model, [[1, *ids[:10], 2] for ids in IDS]))
    assert_profile_is_the_call(pipe, [{"text": TEXTS[0], "text_pair": TEXTS[2]}, TEXTS[1]], pipe)
    with hw.intervene(pipe, hw.Knockout(None, hw.matching("w7"))):
        edited = pipe("w5 w6 w7 w8")[0]["score"], pipe("w5 w6 w7 w9")[0]["score"]
    assert edited[0] != pipe("w5 w6 w7 w8")[0]["score"]

    tokenizer.model_max_length = 12
    tagger = tf.pipeline("token-classification", bert("BertForTokenClassification"), tokenizer=tokenizer)
    assert_profile_is_the_call(tagger, TEXTS, tagger)


def test_a_pipeline_that_runs_an_input_several_times_says_so():
    tokenizer = framing_tokenizer()
    tokenizer.model_max_length = 12
    labels = {"entailment": 0, "contradiction": 1}
    chooser = tf.pipeline(
        "zero-shot-classification",
        bert("BertForSequenceClassification", label2id=labels),
        tokenizer=tokenizer,
    )
    with pytest.raises(hw.InputError, match="each candidate label"):
        hw.profile(chooser, TEXTS, progress=False)
    alone = hw.profile(chooser, TEXTS, tokenizer=tokenizer, progress=False)
    assert alone.protocol["lengths"]["total"] == sum(len(ids) + 2 for ids in IDS)
    options = dict(tokenizer=tokenizer, stride=2, aggregation_strategy="simple")
    tagger = tf.pipeline("token-classification", bert("BertForTokenClassification"), **options)
    with pytest.raises(hw.InputError, match="2 overlapping pieces"):
        hw.profile(tagger, TEXTS, progress=False)
    with hw.watch(tagger) as probe:
        tagger(TEXTS)
    assert probe.report().protocol["inputs"] == 4


def test_a_generating_pipeline_is_profiled_on_its_prompts():
    tokenizer = tiny_tokenizer(adds_bos=True)
    tokenizer.chat_template = TEMPLATE + "{{ 'w5' if add_generation_prompt }}"
    pipe = tf.pipeline("text-generation", tiny("llama"), tokenizer=tokenizer, prefix="w9 ", max_new_tokens=1)
    assert_profile_is_the_call(pipe, TEXTS, pipe)
    assert_profile_is_the_call(pipe, [[{"role": "user", "content": TEXTS[0]}]], pipe)


def test_pipelines_of_images_and_sound():
    pipe = tf.pipeline("image-classification", tiny("vit"), image_processor=image_processor())
    clear = IMAGES[1].copy()
    clear.putalpha(7)
    report = assert_profile_is_the_call(pipe, [IMAGES[0], clear], pipe)
    reference.assert_matches(report, reference.statistics(pipe.model, [pixels(image) for image in IMAGES]))

    model, extractor = wav2vec2()
    pipe = tf.pipeline(
        "audio-classification",
        tf.Wav2Vec2ForSequenceClassification(model.config).eval(),
        feature_extractor=extractor,
    )
    assert_profile_is_the_call(
        pipe, clips(RATE // 8, RATE // 4), lambda sounds: pipe([dict(s) for s in sounds])
    )

    model, processor = llava()
    pipe = tf.pipeline("image-text-to-text", model, processor=processor)
    parts = [{"type": "image", "image": IMAGES[0]}, {"type": "text", "text": "w7"}]
    talks = [[{"role": "user", "content": parts}]]
    assert_profile_is_the_call(pipe, talks, lambda talks: pipe(text=talks, max_new_tokens=1))


def test_a_whole_clip_runs_the_towers_that_have_inputs():
    model, processor = clip()
    texts = reference.statistics(model.text_model, [[1, *ids] for ids in IDS[:2]])
    images = reference.statistics(model.vision_model, [pixels(image) for image in IMAGES])
    pairs = [{"text": text, "image": image} for text, image in zip(TEXTS, IMAGES, strict=False)]
    for inputs, expected in [(TEXTS[:2], (texts, None)), (IMAGES, (None, images)), (pairs, (texts, images))]:
        with pytest.warns(hw.HeadwalkWarning, match="never ran") if None in expected else nullcontext():
            report = hw.profile(model, inputs, tokenizer=processor, progress=False)
        assert report.protocol["inputs"] == 2
        for layers, tower in zip(([0, 1], [2, 3]), expected, strict=True):
            for key in ("entropy", "isometry_deviation"):
                wanted = np.nan if tower is None else tower[key].mean(0)
                np.testing.assert_allclose(report[key].sel(layer=layers), wanted, rtol=1e-4)
