"""A short clip's rows are its own frames, though the model attends to the padding after them."""

import numpy as np
import pytest
import reference
import torch
import transformers as tf
from models import HOSTS, build, in_host, tiny

import headwalk as hw

pytestmark = pytest.mark.filterwarnings("ignore:.*mel filter", "error::headwalk.HeadwalkWarning")
RATE = 16000
CLIPS = [np.random.default_rng(n).uniform(-0.5, 0.5, n).astype(np.float32) for n in (3200, 9600, RATE)]
# At 50 tokens a second.
ROWS = [10, 30, 50]
STATS = hw.Sinks(threshold=0.5)


def whisper():
    model = tiny("whisper", max_source_positions=50, encoder_attention_heads=4)
    return model, tf.WhisperFeatureExtractor(5, chunk_length=1)


def assert_rows(report, patterns, rows):
    """`patterns` are the host's own in float64, for each layer."""
    for layer, pattern in enumerate(patterns):
        for number, own in enumerate(rows):
            A = pattern[number][:, own].detach()
            expected = {
                "entropy": -(A * A.log()).sum(-1).mean(-1),
                "sink_score": A.mean(1).amax(-1),
                "peak_share": A.shape[-1] * A.mean((0, 1)).max(),
            }
            for key, value in expected.items():
                np.testing.assert_allclose(
                    report.per_input(key)[number, layer], value, rtol=1e-4, err_msg=key
                )


@pytest.mark.parametrize("host", HOSTS)
def test_whispers_rows_are_the_real_frames(host):
    model, extractor = whisper()
    features = extractor(CLIPS, sampling_rate=RATE, return_tensors="pt").input_features
    patterns = reference.in_float64(model).model.encoder(features.double(), output_attentions=True).attentions
    clips, options = [(clip, RATE) for clip in CLIPS], dict(stats=STATS, layers=[0, 1], per_input=True)
    report = hw.profile(in_host(model, host), clips, tokenizer=extractor, progress=False, **options)
    assert report.protocol["lengths"] == {"min": 10, "max": 50, "total": 90}
    assert_rows(report, patterns, real := [slice(0, rows) for rows in ROWS])
    with hw.watch(model, **options) as probe:
        model(features, decoder_input_ids=torch.ones(3, 1, dtype=torch.long))
    assert_rows(probe.report(), patterns, real)


def test_the_processors_mask_says_where_a_clip_ends():
    model, extractor = whisper()
    ends_in_silence = np.concatenate([CLIPS[0], 0 * CLIPS[0]])
    batch = extractor(ends_in_silence, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    start = torch.ones(1, 1, dtype=torch.long)
    for mask, rows in ((None, 10), (batch.attention_mask, 20), (torch.ones(1, 100), 50)):
        with hw.watch(model, stats=STATS) as probe:
            model(batch.input_features, attention_mask=mask, decoder_input_ids=start)
        assert probe.report().protocol["lengths"]["total"] == rows


def test_asts_rows_are_the_patches_that_hold_sound():
    spectrogram = dict(num_mel_bins=26, max_length=96)
    sizes = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8)
    model, extractor = build("ASTModel", **sizes, **spectrogram), tf.ASTFeatureExtractor(**spectrogram)
    features = extractor(CLIPS[0], sampling_rate=RATE, return_tensors="pt").input_values
    patterns = reference.in_float64(model)(features.double(), output_attentions=True).attentions
    report = hw.profile(
        model, [(CLIPS[0], RATE)], tokenizer=extractor, stats=STATS, per_input=True, progress=False
    )
    # Two added tokens, and in each of two bands the first two of nine patches, which start at frames 0 and 10 of 18.
    assert_rows(report, patterns, [[0, 1, 2, 3, 11, 12]])


def test_detecting_the_language_is_no_input():
    model, extractor = whisper()
    features = extractor(CLIPS[0], sampling_rate=RATE, return_tensors="pt").input_features
    settings = dict(
        lang_to_id={"<|en|>": 10, "<|fr|>": 11}, task_to_id={"transcribe": 12}, is_multilingual=True
    )
    model.generation_config = tf.GenerationConfig(
        decoder_start_token_id=1, pad_token_id=0, eos_token_id=2, no_timestamps_token_id=60, **settings
    )
    language = {10: "en", 11: "fr"}[int(model.detect_language(features))]
    results = []
    for given in (language, None):
        with hw.watch(model, stats=STATS) as probe, hw.capture(model) as run:
            model.generate(features, language=given, task="transcribe", max_new_tokens=3)
        results.append((probe.report(), len(run.calls)))
    (told, calls), (detected, other_calls) = results
    assert detected.protocol["inputs"] == 1 and calls == other_calls == 3
    np.testing.assert_allclose(detected["entropy"], told["entropy"], rtol=1e-6)
    with hw.watch(model, stats=STATS) as probe:
        model.detect_language(features)
    assert probe.report().protocol["inputs"] == 1
