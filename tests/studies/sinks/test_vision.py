"""Image tokens, sets of sinks and overlays, on ViTs and on models of text and images."""

import copy
from functools import partial

import matplotlib
import numpy as np
import pytest
import torch
import transformers as tf
from edit_cases import spec
from edit_reference import edited_run
from matplotlib import cbook
from matplotlib.figure import Figure
from models import build, padded, tiny, tiny_tokenizer, token_lists
from PIL import Image
from reference import assert_same
from torch.nn.functional import cross_entropy

import headwalk as hw

matplotlib.use("Agg")
QUIET = {"progress": False}
SIZES = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=40)
VISION = dict(SIZES, image_size=12, patch_size=4)
PIXELS = torch.randn(3, 3, 12, 12, generator=torch.Generator().manual_seed(0))
IMAGE = 60
PROMPTS = [
    [1, *[IMAGE] * 9, 7, 8, 7, 8, 9],
    [1, 5, 6, *[IMAGE] * 9, 5, 6, 11, 5, 12],
    [1, 4, *[IMAGE] * 9, 13, 4],
]
close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6)


def llava(**options):
    text = tf.LlamaConfig(vocab_size=61, eos_token_id=None, **SIZES)
    vision = tf.CLIPVisionConfig(**VISION)
    return build(
        "LlavaForConditionalGeneration",
        text_config=text,
        vision_config=vision,
        image_token_id=IMAGE,
        **options,
    )


VIT, LLAVA = tiny("vit", num_labels=5), llava()


def together(prompts=PROMPTS, pixels=PIXELS, side="right"):
    batch = padded(prompts, side)
    return {
        "input_ids": batch["input_ids"],
        "attention_mask": batch["attention_mask"],
        "pixel_values": pixels,
    }


APART = [together([ids], pixels[None]) for ids, pixels in zip(PROMPTS, PIXELS, strict=True)]


@torch.no_grad()
def llava_run(ids, pixels, *specs):
    """The dense reference's logits and layers: a plain Llama, whose table holds the image's features."""
    whole = copy.deepcopy(LLAVA).double()
    embedded = whole(torch.tensor([ids]), pixels[None].double(), output_hidden_states=True).hidden_states[0][
        0
    ]
    plain = tf.LlamaForCausalLM(copy.deepcopy(whole.config.text_config)).double()
    plain.model.load_state_dict(whole.model.language_model.state_dict())
    plain.lm_head, plain.model.embed_tokens = whole.lm_head, torch.nn.Embedding.from_pretrained(embedded)
    return edited_run(plain, list(range(len(ids))), specs)


@torch.no_grad()
def vit_run(pixels, *specs):
    return edited_run(VIT, pixels, specs)


def text_loss(logits, ids):
    scored = [n for n in range(1, len(ids)) if ids[n] != IMAGE]
    return cross_entropy(logits[[n - 1 for n in scored]], torch.tensor(ids)[scored]).item()


def chosen(model, inputs, selector):
    """Each input's chosen positions."""
    stats = hw.AttentionTo({"all": slice(None)}, per_query=True, queries=selector)
    rows = hw.profile(model, inputs, stats=stats, per_input=True, **QUIET).per_input("attention_to")
    return [row["query"].values[row.notnull()].tolist() for row in rows.isel(layer=0, head=0, span=0)]


def members(result, key):
    return [[p for p in np.atleast_1d(row).tolist() if p >= 0] for row in result[f"{key}_position"].values]


def drawn(figure):
    """The grey picture, and the grid on it."""
    picture, cells = figure.axes[0].images
    return picture.get_array(), cells


def fresh():
    return Figure().add_subplot()


@torch.no_grad()
def patch_tokens(model, pixels):
    """For each 4 x 4 patch in reading order, the token that changes most with it as the first layer begins."""
    rows, columns = pixels.shape[1] // 4, pixels.shape[2] // 4
    batch = pixels.repeat(1 + rows * columns, 1, 1, 1)
    for number, (row, column) in enumerate(np.ndindex(rows, columns), 1):
        batch[number, :, 4 * row : 4 * row + 4, 4 * column : 4 * column + 4] += 3
    with hw.capture(model, layers=0) as run:
        model(batch)
    return (run[0].v[1:] - run[0].v[0]).norm(dim=(1, 3)).argmax(1).tolist()


def assert_image_is_the_patches(model, pixels, added):
    expected = patch_tokens(model, pixels)
    assert chosen(model, pixels[None], "image") == [expected] and expected[0] == len(added)
    figure = hw.overlay(model, pixels[None], np.arange(expected[-1] + 1), ax=fresh())
    assert drawn(figure)[1].get_array().tolist() == np.reshape(expected, (pixels.shape[1] // 4, -1)).tolist()
    table = hw.sink_tokens(model, pixels[None], threshold=1e-9, **QUIET)
    assert {name for name in table["token"] if not name.startswith("patch")} == set(added)


@pytest.mark.parametrize(
    "name, options, added",
    [
        ("ViTModel", {}, ["cls"]),
        ("DeiTModel", {}, ["cls", "distillation"]),
        ("Dinov2WithRegistersModel", {"num_register_tokens": 2}, ["cls", "register 0", "register 1"]),
        ("CLIPVisionModel", {}, ["cls"]),
        ("SiglipVisionModel", {"vision_use_head": False}, []),
    ],
)
def test_the_image_of_a_vision_model_is_its_patches(name, options, added):
    pixels = torch.cat([*PIXELS[:2]], 2)[..., :20] if "Dinov2" in name else PIXELS[0]
    assert_image_is_the_patches(build(name, **VISION, **options), pixels, added)


@pytest.mark.parametrize(
    "name, options, added",
    [
        ("vit_tiny_patch16_224", {"reg_tokens": 2}, ["cls", "register 0", "register 1"]),
        ("vit_tiny_patch16_224", {"class_token": False, "global_pool": "avg"}, []),
        ("deit_tiny_distilled_patch16_224", {}, ["cls", "distillation"]),
    ],
)
def test_timm_models(name, options, added):
    pytest.importorskip("torchvision")
    sizes = dict(img_size=(12, 20), patch_size=4, embed_dim=24, depth=2, num_classes=5)
    model = pytest.importorskip("timm").create_model(name, **sizes, **options).eval()
    pixels = torch.cat([*PIXELS[:2]], 2)[..., :20]
    assert_image_is_the_patches(model, pixels, added)
    result = hw.sink_ablation(model, pixels[None], target=[4, 5], **QUIET)
    close(result["clean"], -model(pixels[None]).log_softmax(-1).max().item())


def test_the_image_of_a_language_model_is_its_placeholders_and_words_combine():
    places = [[n for n, token in enumerate(ids) if token == IMAGE] for ids in PROMPTS]
    batch = [together(side="left")]
    assert chosen(LLAVA, batch, "image") == places
    assert chosen(LLAVA, batch, "~(image | first) & prompt")[2] == [1, 11, 12]
    assert chosen(LLAVA, batch, "image" & hw.each([slice(3), slice(5), None]))[:2] == [[1, 2], [3, 4]]
    for text in ("images", "image + first", "image &", "not image", "", "\0"):
        with pytest.raises(hw.InputError, match="only words"):
            hw.Knockout(None, text)


def test_the_image_holds_during_generate():
    options = dict(max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
    stats = [hw.AttentionTo({"image": "image"}, queries="generated"), hw.HeadRoles()]
    with hw.watch(LLAVA, stats=stats) as probe:
        ids = LLAVA.generate(**APART[0], **options).sequences[0, :-1].tolist()
    layers = llava_run(ids, PIXELS[0])[1]
    close(probe.report()["attention_to"][..., 0], [x.A[:, -2:, 1:10].sum(-1).mean(-1) for x in layers])
    whole = hw.profile(LLAVA, [together([ids], PIXELS[:1])], stats=hw.HeadRoles(), **QUIET)
    close(probe.report()["induction_score"], whole["induction_score"])
    with hw.intervene(LLAVA, hw.Knockout("~image", "image")):
        runs = [
            LLAVA.generate(**together(pixels=p, side="left"), **options).logits for p in (PIXELS, -PIXELS)
        ]
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize(
    "model, inputs, message",
    [
        (lambda: tiny("llama"), token_lists(5), "given no pixels"),
        (lambda: LLAVA, [{"inputs_embeds": torch.ones(1, 4, 32)}], "given embeddings"),
        (lambda: LLAVA, token_lists(5), "needs an input that holds one"),
        (lambda: build("ViTMAEModel", **VISION, mask_ratio=0.0), PIXELS, "shuffles its patches"),
        (
            lambda: build("YolosModel", **VISION | {"image_size": [12, 12]}),
            PIXELS,
            "110 tokens.*3 x 3 patches",
        ),
    ],
)
def test_an_image_that_cannot_be_known_is_refused(model, inputs, message):
    with pytest.raises(hw.HeadwalkError, match=message):
        hw.profile(model(), inputs, stats=hw.AttentionTo({"image": "image"}), **QUIET)


def test_placeholders_are_not_duplicates():
    report = hw.profile(LLAVA, [together()], stats=hw.HeadRoles(), per_input=True, **QUIET)
    for number, ids in enumerate(PROMPTS):
        same = torch.tensor([[a == b != IMAGE for b in ids] for a in ids]).tril(-1)
        A = torch.stack([layer.A for layer in llava_run(ids, PIXELS[number])[1]])
        for key, edges in (("duplicate_token_score", same), ("induction_score", same.roll(1, 1))):
            close(report.per_input(key)[number], (A * edges).sum((2, 3)) / len(ids))
    with pytest.raises(hw.NotApplicableError, match="an image's patches"):
        hw.profile(VIT, PIXELS, stats=hw.HeadRoles(), **QUIET)


def test_sink_ablation_on_llava_scores_only_text_and_draws_like_for_like():
    target = hw.each([[0, 3, 4], [5], [0]])
    result = hw.sink_ablation(LLAVA, [together(side="left")], target=target, modes="drop", **QUIET)
    assert members(result, "sink") == [[0, 3, 4], [5], [0]]
    for number, (ids, pixels) in enumerate(zip(PROMPTS, PIXELS, strict=True)):
        close(result.per_input("clean")[number], text_loss(llava_run(ids, pixels)[0], ids))
        sinks, control = (members(result, key)[number] for key in ("sink", "random"))
        assert sorted(ids[p] == IMAGE for p in sinks) == sorted(ids[p] == IMAGE for p in control)
        assert not {0, *sinks} & set(control)
        for key, keys in (("sink", sinks), ("random", control)):
            close(
                result.per_input(key)[number],
                text_loss(llava_run(ids, pixels, spec("drop", keys=keys))[0], ids),
            )
    labelled = [one | {"labels": one["input_ids"]} for one in APART]
    assert_same(hw.sink_ablation(LLAVA, labelled, target=target, modes="drop", **QUIET), result)
    with pytest.raises(hw.InputError, match="of the same kind"):
        hw.sink_ablation(LLAVA, APART, target="image", **QUIET)


def test_next_token_loss_allows_for_image_tokens_that_see_each_other():
    text = tf.Gemma3TextConfig(vocab_size=61, head_dim=8, num_key_value_heads=2, **SIZES)
    vision = tf.SiglipVisionConfig(**VISION | {"image_size": 16}, vision_use_head=False)
    model = build(
        "Gemma3ForConditionalGeneration",
        text_config=text,
        vision_config=vision,
        image_token_index=IMAGE,
        mm_tokens_per_image=4,
    )
    ids = [1, 5, *[IMAGE] * 4, 7, 8, 9]
    batch = together([ids], torch.randn(1, 3, 16, 16))
    batch["token_type_ids"] = (batch["input_ids"] == IMAGE).long()
    result = hw.sink_ablation(model, [batch], modes="drop", **QUIET)
    close(result["clean"], text_loss(model(**batch).logits[0], ids))
    cells = drawn(hw.overlay(model, [batch], np.arange(9), ax=fresh()))[1]
    assert cells.get_array().tolist() == [[2, 3], [4, 5]] and list(cells.get_extent()) == [0, 16, 16, 0]
    batch["token_type_ids"][0, 6] = 1
    with pytest.raises(hw.InputError, match="labels that are -100"):
        hw.sink_ablation(model, [batch], **QUIET)
    labels = batch["input_ids"].masked_fill(torch.arange(9) < 7, -100)
    result = hw.sink_ablation(model, [batch | {"labels": labels}], modes="drop", **QUIET)
    close(result["clean"], model(**batch, labels=labels).loss.item())


def test_a_classifiers_default_metric_is_its_loss():
    labels = torch.tensor([4, 0, 2])
    for inputs, classes in ((PIXELS, None), ([{"pixel_values": PIXELS, "labels": labels}], labels)):
        result = hw.sink_ablation(VIT, inputs, modes="renormalize", **QUIET)
        assert ("top class" if classes is None else "labels") in result.protocol["metric"]
        for number, pixels in enumerate(PIXELS):
            clean = vit_run(pixels)[0]
            wanted = clean.argmax() if classes is None else classes[number]
            ablated = vit_run(pixels, spec("renormalize", keys=members(result, "sink")[number]))[0]
            close(result.per_input("clean")[number], cross_entropy(clean, wanted))
            close(result.per_input("sink")[number], cross_entropy(ablated, wanted))
    for model in (VIT.vit, tiny("vit", num_labels=1)):
        assert "distance" in hw.sink_ablation(model, PIXELS, modes="drop", **QUIET).protocol["metric"]
    for model, inputs, message in (
        (VIT, [{"pixel_values": PIXELS, "labels": labels + 1}], "from 0 to 4"),
        (VIT, [{"pixel_values": PIXELS, "labels": labels}, {"pixel_values": PIXELS}], "others have none"),
    ):
        with pytest.raises(hw.InputError, match=message):
            hw.sink_ablation(model, inputs, **QUIET)


@pytest.mark.parametrize("by, ratio", [("attention", 1.4), ("norm", 1.1)])
@pytest.mark.parametrize("among", [None, "image"])
def test_find_sinks_matches_the_models_own_attention_and_states(by, ratio, among):
    for model, batch, apart in (
        (VIT, PIXELS, [{"pixel_values": pixels[None]} for pixels in PIXELS]),
        (LLAVA, [together(side="left")], APART),
    ):
        found = hw.find_sinks(model, batch, by=by, ratio=ratio, among=among, **QUIET)
        exact, expected = copy.deepcopy(model).double(), []
        exact.set_attn_implementation("eager")
        for number, one in enumerate(apart):
            one = one | {"pixel_values": one["pixel_values"].double()}
            with torch.no_grad():
                run = exact(**one, output_attentions=True, output_hidden_states=True)
            scores = torch.cat(run.attentions).mean((1, 2)).numpy()
            sizes = scores if by == "attention" else torch.cat(run.hidden_states[:2]).norm(dim=-1).numpy()
            places = np.arange(sizes.shape[1])
            if among:
                places = places[1:] if model is VIT else places[np.array(PROMPTS[number]) == IMAGE]
            ratios = sizes / (np.mean if by == "attention" else np.median)(sizes[:, places], 1, keepdims=True)
            if by == "attention" and model is LLAVA:
                chance = np.cumsum(1 / np.arange(sizes.shape[1], 0, -1))[::-1]
                ratios /= np.maximum(chance / chance[places].mean(), 1)
            expected += [
                (number, p, ratios[:, p].argmax(), ratios[:, p].max(), scores[ratios[:, p].argmax(), p])
                for p in places
                if ratios[:, p].max() > ratio
            ]
        table = found.table.sort_values(["input", "position"])
        assert expected
        close(table[["input", "position", "layer", "ratio", "attention"]].to_numpy(float), expected)
        assert chosen(model, batch, found) == [[row[1] for row in expected if row[0] == n] for n in range(3)]


def test_find_sinks_on_text_and_when_there_are_none():
    inputs, model = [*token_lists(12), [], *token_lists(9, seed=1)], tiny("llama")
    with pytest.warns(hw.HeadwalkWarning, match="1 empty input"):
        found = hw.find_sinks(
            model, iter(inputs), ratio=1.05, tokenizer=tiny_tokenizer(), batch_size=1, **QUIET
        )
        result = hw.sink_ablation(model, inputs, target=found, modes="drop", **QUIET)
    assert set(found.table["input"]) == {0, 2} and result["sink_position"].dims == ("input", "member")
    assert found.table["token"].tolist() == [
        f"w{inputs[r.input][r.position]}" for r in found.table.itertuples()
    ]
    with pytest.warns(hw.HeadwalkWarning, match="the highest has"):
        found = hw.find_sinks(VIT, PIXELS, ratio=50, **QUIET)
    assert found.table.empty
    with pytest.raises(hw.InputError, match="picks no token in any input"):
        hw.sink_ablation(VIT, PIXELS, target=found, **QUIET)
    for options, message in (
        ({"by": "size"}, "by is"),
        ({"ratio": 0.3}, "at least 1"),
        ({"among": 10}, "range"),
    ):
        with pytest.raises(hw.InputError, match=message):
            hw.find_sinks(VIT, PIXELS, **options, **QUIET)


def test_a_set_is_ablated_together_whatever_the_batching(tmp_path):
    options = dict(target=hw.each([[1, 5, 6], None, [0, 9]]), layers=[1], **QUIET)
    with pytest.warns(hw.HeadwalkWarning, match="picks no token in 1 inputs"):
        result, apart = (hw.sink_ablation(VIT, PIXELS, batch_size=size, **options) for size in (3, 1))
    assert_same(result, apart)
    assert members(result, "random") == members(apart, "random") and (result.count("excess") == 2).all()
    for number in (0, 2):
        top = vit_run(PIXELS[number])[0].argmax()
        for key in ("sink", "random"):
            edits = [spec(m, keys=members(result, key)[number], layers=[1]) for m in ("drop", "renormalize")]
            close(
                result.per_input(key)[number],
                [cross_entropy(vit_run(PIXELS[number], e)[0], top) for e in edits],
            )
    result.save(tmp_path / "sets.json")
    loaded = hw.Result.load(tmp_path / "sets.json")
    assert loaded.data.identical(result.data) and "set of 2 to 3" in " ".join(str(loaded).split())
    assert "random tokens" in loaded.plot(ax=fresh()).get_legend_handles_labels()[1]


def test_the_control_is_an_even_draw_from_the_other_patches():
    model = build("Dinov2WithRegistersForImageClassification", **VISION, num_register_tokens=2)
    pixels = torch.randn(240, 3, 12, 12, generator=torch.Generator().manual_seed(1))
    options = dict(target=[1, 4, 7], modes="drop", batch_size=240, **QUIET)
    first, second = (
        hw.sink_ablation(model, pixels, seed=s, **options)["random_position"].values for s in (0, 1)
    )
    places, counts = np.unique(first, return_counts=True)
    assert places.tolist() == [3, 5, 6, 8, 9, 10, 11] and (abs(counts - 720 / 7) < 27).all()
    assert (np.diff(first) > 0).all() and (first != second).any(1).mean() > 0.9
    same_prompt = [together(PROMPTS[:1] * 3)]
    controls = hw.sink_ablation(LLAVA, same_prompt, target=[2, 3], modes="drop", **QUIET)
    assert len(set(map(tuple, members(controls, "random")))) > 1


def test_sink_tokens_names_patches_and_counts_placeholders_as_one_token():
    scores = [torch.cat([x.A.mean(1) for x in vit_run(pixels)[1]]) for pixels in PIXELS]
    passed = (torch.stack(scores) > 0.15).double()
    names = ["cls", *(f"patch {row},{column}" for row, column in np.ndindex(3, 3))]
    table = hw.sink_tokens(VIT, PIXELS, threshold=0.15, **QUIET).set_index("token").reindex(names).fillna(0)
    close(table[["as_sink", "head_share"]].T, [passed.amax(1).sum(0), passed.mean((0, 1))])
    row = hw.sink_tokens(LLAVA, APART, threshold=0.15, **QUIET).set_index("id").loc[IMAGE]
    scores = [
        torch.cat([x.A.mean(1) for x in llava_run(ids, pixels)[1]])[:, torch.tensor(ids) == IMAGE]
        for ids, pixels in zip(PROMPTS, PIXELS, strict=True)
    ]
    assert (row["occurrences"], row["as_sink"]) == (27, (torch.cat(scores, 1) > 0.15).any(0).sum())


def test_length_sweep_keeps_each_image():
    for inputs in ([together(side="left")], iter(APART)):
        with pytest.warns(hw.HeadwalkWarning, match="1 inputs have fewer"):
            sweep = hw.length_sweep(
                LLAVA, inputs, lengths=[13, 15], stats=hw.Sinks(), per_input=True, **QUIET
            )
        for number, length in np.ndindex(2, 2):
            layers = llava_run(PROMPTS[number][: 13 + 2 * length], PIXELS[number])[1]
            found = sweep.per_input("first_token_score").sel(input=number, length=13 + 2 * length)
            close(found, [layer.A[:, :, 0].mean(1) for layer in layers])
    for model, inputs, lengths, message in (
        (LLAVA, [together()], [12, 15], "image of input 1 does not end"),
        (LLAVA, APART[1:], [2], "takes an image whole"),
        (VIT, PIXELS, [4, 8], "patches are a grid"),
    ):
        with pytest.raises(hw.InputError, match=message):
            hw.length_sweep(model, inputs, lengths=lengths, **QUIET)


@pytest.mark.parametrize("family", ["vit", "llava"])
def test_the_other_experiments(family):
    if family == "vit":
        model, inputs, sources, image, run = VIT, PIXELS, -PIXELS, range(1, 10), partial(vit_run, PIXELS[1])
        other, apart = vit_run(-PIXELS[1])[1], PIXELS
    else:
        model, inputs, sources, image = (
            LLAVA,
            [together(side="left")],
            [together(pixels=-PIXELS)],
            range(3, 12),
        )
        run, other, apart = (
            partial(llava_run, PROMPTS[1], PIXELS[1]),
            llava_run(PROMPTS[1], -PIXELS[1])[1],
            APART,
        )
    (logits, clean), image, metric = run(), list(image), hw.logit_diff(3, 4)

    def change(*specs):
        last = (run(*specs)[0] - logits).view(-1, logits.shape[-1])[-1]
        return last[3] - last[4]

    sweep = hw.norm_sweep(model, inputs, target="image", factors=[3], layers=0, **QUIET)
    scaled = run(spec("residual", token=image, factor=3, layers=[0]))[1]
    close(sweep.per_input("token_score")[1, 0, 0], [x.A.mean(1)[:, image].amax(1).mean() for x in scaled])
    assert_same(
        *(hw.norm_sweep(model, x, factors=[3], batch_size=n, **QUIET) for x, n in ((inputs, 3), (apart, 1)))
    )

    distance = hw.compare(model, hw.Knockout(None, "image"), inputs, **QUIET).per_input("walk_distance")[1]
    edited = run(spec("renormalize", keys=image))[1]
    close(distance, [(a.A - b.A).mean(0).abs().sum(1).mean() / 2 for a, b in zip(clean, edited, strict=True)])

    options = dict(metric=metric, heads=[(0, 2)], queries="image", **QUIET)
    effect = hw.patch_heads(model, inputs, sources, **options).per_input("effect")[1, 0, 0, 2]
    patch = spec("patch", site="z", source=other, layers=[0], heads=[2], queries=image)
    close(effect, change(patch), atol=1e-5)

    edges = hw.edge_effects(
        model, inputs, metric=metric, spans={"i": "image"}, top=1, verify=1, **QUIET
    ).edges
    edge = edges.iloc[1]
    knockout = spec("drop", keys=[edge["key"]], queries=[edge["query"]], heads=[edge["head"]])
    close(edge["exact"], change(knockout | {"layers": [edge["layer"]]}), atol=1e-5)

    tables = [
        hw.massive_activations(model, x, min_size=0, min_ratio=4, layers=0, **QUIET) for x in (inputs, apart)
    ]
    assert len(tables[0]) and tables[0]["occurrences"].sum() == tables[1]["occurrences"].sum()
    kernels = [
        hw.graphons(model, x, resolution=4, order="position", **QUIET)["kernel"] for x in (inputs, apart)
    ]
    close(*kernels)


def test_an_overlay_lies_on_the_processors_crop():
    photo = np.zeros((60, 120, 3), np.uint8)
    # The crop keeps the middle 60 columns, so this is the patch in row 2 and column 0.
    photo[40:, 30:50] = 255
    processor = tf.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
    pixels = processor(Image.fromarray(photo), return_tensors="pt").pixel_values
    values = np.zeros(10)
    values[[0, 7]] = 1000, 1
    ax = fresh()
    assert (
        hw.overlay(VIT, pixels, values, ax=ax)
        is hw.overlay(VIT, pixels, hw.each([[0, 7]]), ax=ax)
        is ax.figure
    )
    picture, cells = ax.images[:2]
    bright = picture.get_array() > picture.get_array().max() / 2
    assert np.array_equal(bright, np.kron(cells.get_array(), np.ones((4, 4))) > 0) and cells.get_clim() == (
        0,
        1,
    )
    assert list(picture.get_extent()) == list(cells.get_extent()) == [0, 12, 12, 0]
    assert [box.get_bbox().bounds for box in ax.patches] == [(0, 8, 4, 4)]


def test_an_overlay_takes_one_images_tokens_from_among_text():
    prompts = [PROMPTS[0], [1, *[IMAGE] * 9, 5, *[IMAGE] * 9, 6]]
    batch = [together(prompts, side="left")]
    for values, first in ((torch.arange(21.0, requires_grad=True), 11), (list(range(18)), 9)):
        picture, cells = drawn(hw.overlay(LLAVA, batch, values, input=1, image=1, ax=fresh()))
        close(picture, PIXELS[2].mean(0))
        assert cells.get_array().flatten().tolist() == list(range(first, first + 9))
    with_cls = [together([[1, *[IMAGE] * 10, 5]], PIXELS[:1])]
    figure = hw.overlay(llava(vision_feature_select_strategy="full"), with_cls, np.arange(12))
    assert drawn(figure)[1].get_array().flatten().tolist() == list(range(2, 11))
    matplotlib.pyplot.close(figure)
    for values, options, message in (
        (np.zeros(21), {}, "15 tokens, or of its 9 image"),
        ("image", {"input": 2}, "no input 2"),
        ("image", {"image": 1}, "has 1 images"),
        ({"a": 1}, {}, "one number for each token"),
    ):
        with pytest.raises(hw.InputError, match=message):
            hw.overlay(LLAVA, batch, values, **options)


def test_an_overlay_puts_qwens_flat_patches_together_again():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    model = build(
        "Qwen2VLForConditionalGeneration",
        text_config=dict(SIZES, vocab_size=61, num_key_value_heads=2, rope_parameters=rope),
        vision_config=dict(depth=1, embed_dim=16, hidden_size=32, num_heads=2, patch_size=2),
        image_token_id=IMAGE,
    )
    photo = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
    processor = tf.Qwen2VLImageProcessorPil(patch_size=2, do_resize=False, do_normalize=False)
    ids = torch.tensor([[1, *[IMAGE] * 6, 5]])
    batch = {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).long()}
    batch |= processor(Image.fromarray(photo), return_tensors="pt")
    picture, cells = drawn(hw.overlay(model, [batch], np.arange(8), ax=fresh()))
    close(picture, photo.mean(-1) / 255)
    assert cells.get_array().tolist() == [[1, 2, 3], [4, 5, 6]] and list(cells.get_extent()) == [0, 12, 8, 0]


def test_a_whole_clip_has_its_image_in_one_tower():
    model = build("CLIPModel", text_config=dict(SIZES, vocab_size=61), vision_config=VISION)
    batch = [{"input_ids": torch.tensor(token_lists(4, 4, 4)), "pixel_values": PIXELS}]
    with pytest.raises(hw.InputError, match=r"\[0, 1\] or \[2, 3\]"):
        hw.find_sinks(model, batch, **QUIET)
    sinks = hw.find_sinks(model, batch, ratio=1, among="image", layers=[2, 3], **QUIET)
    ax = hw.overlay(model, batch, sinks, input=1, ax=fresh()).axes[0]
    close(ax.images[0].get_array(), PIXELS[1].mean(0))
    outlined = {f"patch {box.get_y() / 4:g},{box.get_x() / 4:g}" for box in ax.patches}
    assert outlined and outlined == set(sinks.table.query("input == 1")["token"])


def test_text_and_photographs_go_through_the_processor():
    tokenizer = tiny_tokenizer(adds_bos=True)
    tokenizer.add_tokens([f"w{IMAGE}"], special_tokens=True)
    processor = tf.LlavaProcessor(
        tf.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12}),
        tokenizer,
        patch_size=4,
        image_token=f"w{IMAGE}",
    )
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8))
    inputs = [{"text": "w4 w5 w6"}, {"text": f"w4 w{IMAGE} w13 w4", "image": photo}]
    options = dict(tokenizer=processor, **QUIET)
    pixels = processor.image_processor(photo, return_tensors="pt").pixel_values[0]
    logits, layers = llava_run(PROMPTS[2], pixels)
    result = hw.sink_ablation(LLAVA, inputs, modes="drop", **options)
    close(result.per_input("clean")[1], text_loss(logits, PROMPTS[2]))
    with pytest.warns(hw.HeadwalkWarning, match="1 inputs have fewer"):
        sweep = hw.length_sweep(LLAVA, inputs, lengths=[13], stats=hw.Sinks(), **options)
    close(sweep["first_token_score"][0], [layer.A[:, :, 0].mean(1) for layer in layers])
    figure = hw.overlay(LLAVA, inputs, np.arange(13), input=1, tokenizer=processor, ax=fresh())
    close(drawn(figure)[0], pixels.mean(0))


@pytest.fixture(scope="module")
def vit_base():
    name = "google/vit-base-patch16-224"
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = Image.open(file).copy()
    return tf.AutoModelForImageClassification.from_pretrained(name).eval(), [photo]


LATE = dict(layers=range(6, 12), **QUIET)


@pytest.mark.slow
def test_vit_base_has_nine_sinks_that_the_default_misses(vit_base):
    default = hw.sink_ablation(*vit_base, modes="drop", **LATE)
    assert default["target_is_sink"] == 0 and "no conclusion about sinks" in default.findings()[0]
    assert len(hw.find_sinks(*vit_base, **LATE).table) == 9


@pytest.mark.slow
def test_vit_bases_sinks_have_high_norms_and_matter_more_than_random_patches(vit_base):
    by_norm, by_attention = (hw.find_sinks(*vit_base, by=by, **LATE) for by in ("norm", "attention"))
    assert set(by_norm.table["position"]) == set(by_attention.table["position"])
    result = hw.sink_ablation(*vit_base, target=by_norm, modes="renormalize", **LATE)
    assert result["sink_effect"] > 10 * abs(result["random_effect"]) and not result.protocol["notes"]


def test_log_prob_appends_an_answer_after_an_image():
    answers = [[7], [20, 21, 22], [9, 10]]
    edits = {"last": hw.AblateHeads([0], queries=-1)}
    result = hw.evaluate(LLAVA, together(side="left"), edits, metric=hw.log_prob(answers), progress=False)
    for number, (ids, pixels, answer) in enumerate(zip(PROMPTS, PIXELS, answers, strict=True)):
        logits = llava_run(ids + answer[:-1], pixels, spec("heads", heads=[0], queries=[len(ids) - 1]))[0]
        expected = logits[-len(answer) :].log_softmax(-1)[range(len(answer)), answer].sum()
        assert result.per_input("value")[number, 0] == pytest.approx(float(expected), rel=1e-4)
    with pytest.raises(hw.InputError, match="an image classifier"):
        hw.evaluate(VIT, PIXELS, edits, metric=hw.log_prob(1), progress=False)
