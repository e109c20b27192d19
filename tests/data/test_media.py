import io
import struct
import zlib

import datasets
import numpy as np
import pytest
import reference
import torch
import transformers as tf
from media import RATE, SIZES, clips, image_processor, llava, pictures, pixels, saved_vit, wav2vec2
from models import VOCAB, build, tiny, tiny_tokenizer
from PIL import Image
from torch.utils.data import DataLoader

import headwalk as hw

VIT, IMAGES = tiny("vit"), pictures(3)
pytestmark = pytest.mark.filterwarnings("error:Some images")


def profile(model, inputs, **options):
    return hw.profile(model, inputs, **{"progress": False, "per_input": True, "stats": hw.Sinks(), **options})


def of_vit(inputs, **options):
    return profile(VIT, inputs, **{"tokenizer": image_processor(), **options})


def assert_same_inputs(a, b):
    assert a.protocol["lengths"] == b.protocol["lengths"]
    np.testing.assert_allclose(a.per_input("entropy"), b.per_input("entropy"), rtol=1e-4, atol=1e-6)


def watched(model, batches, **options):
    with torch.no_grad(), hw.watch(model, stats=hw.Sinks(), per_input=True, **options) as probe:
        for batch in batches:
            model(**batch)
    return probe.report()


def reopened(image, format="png", **options):
    image.save(file := io.BytesIO(), format, **options)
    return Image.open(file)


def test_images_go_through_the_processor_that_is_saved_with_the_model(tmp_path):
    report = profile(saved_vit(tmp_path), IMAGES, stats=None)
    reference.assert_matches(report, reference.statistics(VIT, [pixels(image) for image in IMAGES]))
    assert report.protocol["processor"].startswith("ViTImageProcessor")
    other = tf.ViTImageProcessorPil(size={"height": 12, "width": 12}, image_mean=[0, 0, 0])
    assert of_vit(IMAGES, tokenizer=other).protocol["processor"] != of_vit(IMAGES).protocol["processor"]
    with pytest.raises(hw.InputError, match="differ in their processor"):
        of_vit(IMAGES, tokenizer=other).merge(of_vit(IMAGES))


def test_two_models_with_different_processors_are_compared_only_through_one(tmp_path):
    first, second = saved_vit(tmp_path / "a"), saved_vit(tmp_path / "b")
    hw.compare(first, second, IMAGES[:1], progress=False)
    tf.ViTImageProcessorPil(size={"height": 12, "width": 12}, do_normalize=False).save_pretrained(second)
    with pytest.raises(hw.InputError, match="processors make different tensors"):
        hw.compare(first, second, IMAGES[:1], progress=False)
    hw.compare(first, second, IMAGES[:1], tokenizer=image_processor(), progress=False)


def test_every_way_of_holding_images_gives_the_same(tmp_path):
    paths = [tmp_path / f"{number}.png" for number in range(3)]
    for image, path in zip(IMAGES, paths, strict=True):
        image.save(path)
    split = datasets.Dataset.from_dict({"image": IMAGES, "label": [0, 1, 0], "text": ["a", "b", "c"]})
    expected = profile(VIT, torch.stack([pixels(image) for image in IMAGES]))
    for inputs in (
        tuple(IMAGES),
        iter(IMAGES),
        paths,
        [str(path) for path in paths],
        np.stack(IMAGES),
        [(image, 1) for image in IMAGES],
        DataLoader(IMAGES, batch_size=2, collate_fn=list),
        split,
        split[:],
        split["image"],
        split.rename_column("image", "photo"),
        split.with_format("torch"),
        split.with_format("numpy"),
        split.cast_column("image", datasets.Image(decode=False)),
    ):
        assert_same_inputs(of_vit(inputs), expected)
    assert_same_inputs(of_vit(IMAGES, tokenizer=pixels), expected)
    assert_same_inputs(of_vit(IMAGES, forward=lambda model, batch: model(**batch)), expected)
    assert of_vit(IMAGES[0]).protocol["inputs"] == 1


def test_forward_still_gets_images_as_they_are():
    report = profile(VIT, IMAGES, forward=lambda model, image: model(pixels(image)[None]))
    assert_same_inputs(report, of_vit(IMAGES))


def test_a_text_model_still_reads_the_captions():
    rows = [{"image": IMAGES[0], "text": "w5 w6 w7"}]
    assert profile(tiny("llama"), rows, tokenizer=tiny_tokenizer()).protocol["lengths"]["total"] == 3


def test_a_metric_reads_the_rows_labels():
    seen = []

    def metric(logits, batch):
        seen.append(batch["label"].tolist())
        return logits.gather(1, batch["label"][:, None])

    rows = [{"image": image, "label": label} for image, label in zip(IMAGES, [1, 0, 1], strict=True)]
    hw.sink_ablation(VIT, rows, tokenizer=image_processor(), metric=metric, progress=False)
    assert seen[0] == [1, 0, 1]


def test_images_in_other_modes_give_what_the_plain_one_gives():
    image, exif = IMAGES[0], Image.Exif()
    grey, palette, exif[0x0112] = image.convert("L"), image.quantize(64), 6
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    cases = [
        (grey, grey.convert("RGB")),
        (grey.convert("LA"), grey.convert("RGB")),
        (reopened(deep), grey.convert("RGB")),
        (reopened(deep, "ppm"), grey.convert("RGB")),
        (reopened(palette), palette.convert("RGB")),
        (image.convert("RGBA"), image),
        (image.convert("CMYK"), image),
        (reopened(image.rotate(90), exif=exif), image),
    ]
    odd, plain = zip(*cases, strict=True)
    assert_same_inputs(of_vit(list(odd)), profile(VIT, [pixels(image) for image in plain]))


def test_transparency_and_further_frames_are_noted():
    clear = IMAGES[0].copy()
    clear.putalpha(0)
    with pytest.warns(hw.HeadwalkWarning, match="made white"):
        assert_same_inputs(of_vit([clear]), of_vit([Image.new("RGB", (12, 12), "white")]))
    with pytest.warns(hw.HeadwalkWarning, match="several frames"):
        pages = reopened(IMAGES[0].copy(), "tiff", save_all=True, append_images=pictures(1, seed=1))
        assert_same_inputs(of_vit([pages]), of_vit(IMAGES[:1]))


@pytest.mark.parametrize("bits", [10, 12, 13, 14])
def test_fewer_bits_in_a_16_bit_image_need_their_white_level(bits):
    grey, white = IMAGES[0].convert("L"), 2**bits - 1
    deep = reopened(Image.fromarray((np.asarray(grey) / 255 * white).round().astype(np.uint16)))
    with pytest.raises(hw.InputError, match=r"nearly black.*white_level"):
        of_vit([deep])
    floats = Image.fromarray(np.asarray(grey, dtype=np.float32) / 255)
    rows = [{"image": deep, "white_level": white}, {"image": floats, "white_level": 1}]
    assert_same_inputs(of_vit(rows), of_vit([grey, grey]))
    with pytest.raises(hw.InputError, match=r"nearly black.*white_level"):
        of_vit([np.asarray(deep)])
    arrays = [{"image": np.asarray(deep), "white_level": white}, np.asarray(grey)]
    assert_same_inputs(of_vit(arrays), of_vit([grey, grey]))
    assert_same_inputs(of_vit({"image": [deep, deep], "white_level": white}), of_vit([grey, grey]))


def colour_png(samples):
    """With 16 bits a channel, which Pillow cannot write."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    head = struct.pack(">IIBBBBB", samples.shape[1], samples.shape[0], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    content = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    return Image.open(io.BytesIO(content))


def test_12_bit_colour_and_thin_strips_are_refused():
    samples = np.asarray(IMAGES[0]).astype(np.uint16)
    assert_same_inputs(of_vit([colour_png(samples * 257)]), of_vit(IMAGES[:1]))
    with pytest.raises(hw.InputError, match=r"16-bit colour.*nearly black"):
        of_vit([colour_png(samples * 16)])
    with pytest.raises(hw.InputError, match=r"20000 x 1 pixels.*at most 100 times"):
        of_vit([reopened(Image.new("RGB", (20000, 1)))])


def test_a_model_of_one_channel_gets_grey_images():
    model = tiny("vit", num_channels=1)
    grey = tf.ViTImageProcessorPil(size={"height": 12, "width": 12}, image_mean=[0.5], image_std=[0.5])
    expected = profile(model, [pixels(image.convert("L").convert("RGB"))[:1] for image in IMAGES])
    assert_same_inputs(profile(model, IMAGES, tokenizer=grey), expected)


@pytest.mark.parametrize(
    ("model", "inputs", "given", "message"),
    [
        (VIT, IMAGES, None, "has no processor for that. Pass one as tokenizer="),
        (VIT, IMAGES, tf.Wav2Vec2FeatureExtractor(), "tokenizer= is no processor for that"),
        (VIT, IMAGES, lambda image: image, "not a tensor"),
        (VIT, [IMAGES[0].convert("F")], pixels, "32-bit"),
        (VIT, ["a cat"], image_processor(), r"Input 0 \(a cat\) should be an image"),
        (VIT, ["file://cat.png"], image_processor(), "is a URL"),
        (VIT, [{"a": IMAGES[0], "b": IMAGES[1]}], pixels, "several image columns"),
        (VIT, [{"image": [[1, 2], [3, 4]], "text": "a"}], pixels, "'image' is a list, which"),
        (VIT, clips(RATE), None, "has sound, but .* reads only image"),
        (tiny("llama"), IMAGES, None, "has an image, but .* reads only text"),
    ],
)
def test_refusals_name_their_cause(model, inputs, given, message):
    with pytest.raises(hw.InputError, match=message):
        profile(model, inputs, tokenizer=given)


def test_clips_give_what_each_gives_alone_and_masked_padding_is_not_counted():
    (model, extractor), sounds = wav2vec2(), clips(2000, 3000, 3000)
    arrays = [sound["array"] for sound in sounds]
    expected = watched(model, (extractor(one, sampling_rate=RATE, return_tensors="pt") for one in arrays))
    assert expected.protocol["lengths"] == {"min": 12, "max": 18, "total": 48}
    padded = extractor(arrays, sampling_rate=RATE, padding=True, return_tensors="pt")
    for inputs in (
        sounds,
        [{"raw": array, "sampling_rate": RATE} for array in arrays],
        [(torch.tensor(array)[None], RATE) for array in arrays],
        datasets.Dataset.from_dict({"audio": sounds, "text": ["a", "b", "c"]}),
        padded,
    ):
        assert_same_inputs(profile(model, inputs, tokenizer=extractor), expected)
    assert_same_inputs(watched(model, [padded]), expected)


@pytest.mark.parametrize(
    ("sound", "message"),
    [
        ((np.zeros(4000), 8000), "sampled at 8000 Hz, but the model needs 16000"),
        (np.zeros(4000), "not sound with a sampling rate"),
        ("talk.wav", "Decode it"),
        ((np.zeros((4000, 2)), RATE), "must be one channel"),
        ((np.zeros(4000, dtype=np.int16), RATE), "divide by 32768"),
        ((np.full(4000, np.nan), RATE), "NaN"),
        ((np.zeros(20), RATE), "has 20 samples"),
    ],
)
def test_sound_is_never_guessed_at(sound, message):
    model, extractor = wav2vec2()
    with pytest.raises(hw.InputError, match=message):
        profile(model, [sound], tokenizer=extractor)


@pytest.mark.filterwarnings("ignore:.*mel filter")
def test_a_processor_of_fixed_length_may_pad_but_not_cut():
    whisper = tiny("whisper", max_source_positions=50), tf.WhisperFeatureExtractor(5, chunk_length=1)
    spectrogram = dict(num_mel_bins=16, max_length=96)
    ast = build("ASTModel", **SIZES, **spectrogram), tf.ASTFeatureExtractor(**spectrogram)
    for model, extractor in (whisper, ast):
        report = profile(model, clips(8000, 15000), tokenizer=extractor, layers=[0, 1])
        assert report.protocol["inputs"] == 2
        with pytest.raises(
            hw.InputError, match=r"Input 1 is 1.1 s long, and the model's processor would drop"
        ):
            profile(model, clips(8000, 17600), tokenizer=extractor)


def test_a_prompt_and_its_images_go_through_the_processor_together():
    model, processor = llava()
    first, second, _ = IMAGES
    image = [VOCAB] * 4
    prompts = [[1, 4, *image, 7, 8, 2], [1, 4, *image, 9, *image, 2], [1, 4, 10, 11, 2]]
    batches = [{"input_ids": torch.tensor([ids])} for ids in prompts]
    batches[0]["pixel_values"] = pixels(first)[None]
    batches[1]["pixel_values"] = torch.stack([pixels(second), pixels(first)])
    expected = watched(model, batches)

    def turn(*parts):
        parts = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", **p} for p in parts]
        return [{"role": "user", "content": parts}]

    plain = [{"role": "user", "content": "w10 w11"}]
    rows = [
        {"messages": turn({}, "w7 w8"), "images": [first]},
        {"messages": turn({}, "w9", {}), "images": [second, first]},
        {"messages": turn("w10 w11"), "images": []},
    ]
    marked = [
        {"text": "w4 <image> w7 w8 </s>", "image": first},
        {"text": "<s> w4 <image> w9 <image> </s>", "images": [second, first]},
        "w4 w10 w11 </s>",
    ]
    for inputs in (
        marked,
        [{"text": "w7 w8", "image": first}, marked[1], plain],
        [turn({"image": first}, "w7 w8"), turn({"image": second}, "w9", {"image": first}), plain],
        datasets.Dataset.from_list(rows),
    ):
        assert_same_inputs(report := profile(model, inputs, tokenizer=processor), expected)
    assert report.protocol["processor"].startswith("LlavaProcessor") and report.protocol["chat_template"]


def test_a_prompt_with_an_image_follows_bos_and_max_length():
    model, processor = llava(template=None)
    row, image = {"text": "w7 w8 w9", "image": IMAGES[0]}, [VOCAB] * 4
    for options, ids in [({}, [1, *image, 7, 8, 9]), ({"bos": False, "max_length": 5}, [*image, 7])]:
        expected = watched(
            model, [{"input_ids": torch.tensor([ids]), "pixel_values": pixels(IMAGES[0])[None]}]
        )
        assert_same_inputs(profile(model, row, tokenizer=processor, **options), expected)
    for inputs, options, message in [
        (row, {"max_length": 4}, "would cut into the image"),
        (row, {"tokenizer": image_processor()}, "whole processor"),
        ({"text": "<image> w7 <image>", "image": IMAGES[0]}, {}, "processor refuses input 0"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "neither it nor its row holds the image"),
    ]:
        with pytest.raises(hw.InputError, match=message):
            profile(model, inputs, **{"tokenizer": processor, **options})


def test_columns_of_images_and_sound_must_have_one_length():
    clip = {"array": np.zeros(RATE, dtype=np.float32), "sampling_rate": RATE}
    with pytest.raises(hw.InputError, match="differ in length"):
        of_vit({"image": IMAGES[:2], "audio": clip})
