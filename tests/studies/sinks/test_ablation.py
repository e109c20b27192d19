import numpy as np
import pytest
import reference
import scipy.stats
import torch
from edit_cases import spec
from edit_reference import edited_run
from folders import FIXTURES
from models import HOSTS, attachments, in_host, padded, tiny, token_lists
from reference import assert_same

import headwalk as hw

INPUTS = token_lists(9, 12, 5, 7)


@torch.no_grad()
def loss(model, ids, *specs):
    return float(
        torch.nn.functional.cross_entropy(edited_run(model, ids, specs)[0][:-1], torch.tensor(ids[1:]))
    )


@pytest.mark.parametrize("host", HOSTS)
def test_sink_ablation_matches_the_reference(host):
    model = tiny("llama")
    result = hw.sink_ablation(in_host(model, host), INPUTS, batch_size=3, progress=False)
    for number, ids in enumerate(INPUTS):
        scores = torch.cat([layer.A.mean(1) for layer in edited_run(model, ids, [])[1]])
        sink, control = (int(result[f"{key}_position"][number]) for key in ("sink", "random"))
        assert sink == scores.mean(0).argmax() and control not in (0, sink)
        assert result.per_input("clean")[number] == pytest.approx(loss(model, ids), rel=1e-4)
        for key, token in (("sink", sink), ("random", control)):
            expected = [loss(model, ids, spec(mode, keys=[token])) for mode in ("drop", "renormalize")]
            np.testing.assert_allclose(result.per_input(key)[number], expected, rtol=1e-4)
    paired = scipy.stats.ttest_rel(result.per_input("sink"), result.per_input("random"))
    np.testing.assert_allclose(result.interval("excess", confidence=0.9).T, paired.confidence_interval(0.9))


def test_a_sweep_by_head_with_the_users_metric_and_labels():
    model, batch = tiny("gpt2"), {**padded(INPUTS, "left"), "labels": torch.tensor([4, 5, 6, 7])}

    def answer(logits, batch):
        assert batch["input_index"].tolist() == [0, 1, 2, 3]
        return logits[torch.arange(4), batch["attention_mask"].sum(-1) - 1, batch["labels"]]

    result = hw.sink_ablation(
        model, [batch], metric=answer, target="first", modes="drop", by="head", progress=False
    )
    assert result["excess"].dims == ("mode", "layer", "head")
    expected = edited_run(model, INPUTS[2], [spec("drop", keys=[0], layers=[1], heads=[3])])[0][-1, 6]
    assert result.per_input("sink").sel(input=2, mode="drop", layer=1, head=3) == pytest.approx(
        expected.item(), rel=1e-4
    )
    assert "answer" in str(result) and len(result.to_frame()) == 3 + 5 * 8


def test_batching_changes_nothing_and_short_inputs_are_left_out():
    model = tiny("gpt2")
    with pytest.warns(hw.HeadwalkWarning, match="1 inputs were too short"):
        results = [
            hw.sink_ablation(model, [*INPUTS, [5]], by="layer", batch_size=size, progress=False)
            for size in (1, 5)
        ]
    np.testing.assert_allclose(results[0]["random"], results[1]["random"], rtol=1e-5)
    assert (results[0].count("excess") == 4).all()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: tiny("gpt2"), {"metric": lambda logits, batch: logits.mean()}, "Do not average"),
        (lambda: tiny("gpt2"), {"metric": lambda logits, batch: logits[:, 0, 0] / 0}, "NaN or infinite"),
        (lambda: tiny("gpt2"), {"by": "token"}, "by is"),
        (lambda: tiny("gpt2"), {"target": slice(2, None)}, "enough tokens that could be the control"),
    ],
)
def test_sink_ablation_names_what_is_wrong(model, options, message):
    model = model()
    before = attachments(model)
    with pytest.raises(hw.InputError, match=message):
        hw.sink_ablation(model, INPUTS, progress=False, **options)
    assert attachments(model) == before


def test_ctrl_c_keeps_the_finished_batches():
    def metric(logits, batch):
        if batch["input_index"][0] == 2:
            raise KeyboardInterrupt
        return logits[:, 3, 0]

    with pytest.raises(KeyboardInterrupt) as caught:
        hw.sink_ablation(tiny("gpt2"), INPUTS, metric=metric, batch_size=2, progress=False)
    result = caught.value.partial_report
    assert (result.protocol["inputs"], result.protocol["interrupted"]) == (2, True)


@pytest.mark.parametrize("site", ["residual", "attention_input"])
@pytest.mark.parametrize("host", HOSTS)
def test_norm_sweep_matches_the_reference(host, site):
    model = tiny("llama")
    result = hw.norm_sweep(
        in_host(model, host), INPUTS, factors=[1, 6], target=1, site=site, threshold=0.2, progress=False
    )
    for scaled in (0, 1):
        for factor in (1, 6):
            runs = [
                edited_run(model, ids, [spec(site, token=1, factor=factor, layers=[scaled])])[1]
                for ids in INPUTS
            ]
            scores = np.array([[layer.A[:, :, 1].mean(1).tolist() for layer in run] for run in runs])
            at = {"scaled_layer": scaled, "factor": factor}
            np.testing.assert_allclose(result["token_score"].sel(at), scores.mean((0, 2)), rtol=1e-4)
            np.testing.assert_allclose(result["sink_share"].sel(at), (scores > 0.2).mean((0, 2)))


@pytest.mark.parametrize("experiment", [hw.sink_ablation, hw.norm_sweep])
def test_results_save_and_old_files_open(experiment, tmp_path):
    result = experiment(tiny("gpt2"), INPUTS, progress=False)
    result.save(tmp_path / "result.json")
    loaded, old = (
        hw.Result.load(tmp_path / "result.json"),
        hw.Result.load(FIXTURES / f"{result.kind}-v1.json"),
    )
    assert type(loaded) is type(old) is type(result)
    assert loaded.data.identical(result.data) and str(loaded) == str(result)
    # The defaults choose other tokens now, so those of the file are named.
    if experiment is hw.sink_ablation:
        targets = {("sink", key): old[f"{key}_position"].values.tolist() for key in ("sink", "random")}
    else:
        first_layers = [reference.dense_layers(tiny("gpt2"), ids)[0].A.mean((0, 1)) for ids in INPUTS]
        unscaled = old.per_input("token_score").values[:, 0, 0, 0]
        places = [
            int((own - score).abs().argmin()) for own, score in zip(first_layers, unscaled, strict=True)
        ]
        targets = {("token_score", "token_score"): places}
    for (key, old_key), places in targets.items():
        again = experiment(tiny("gpt2"), INPUTS, target=hw.each(places), progress=False)
        np.testing.assert_allclose(old[old_key], again[key], atol=1e-4)
    with pytest.raises(hw.HeadwalkError, match="not a report"):
        hw.Report.load(tmp_path / "result.json")


def test_masks_and_labels_follow_a_left_padded_batch():
    model, batch = tiny("llama"), padded(INPUTS, "left")
    mask = (batch["position_ids"] == 2) & (batch["attention_mask"] == 1)
    for measure in (
        lambda chosen: hw.profile(model, [batch], stats=[hw.Sinks(queries=chosen)]),
        lambda chosen: hw.compare(model, hw.AblateSink(chosen), [batch], max_length=8),
        lambda chosen: hw.sink_ablation(model, [batch], target=chosen),
    ):
        assert_same(measure(mask), measure(2))
    labels = batch["input_ids"].masked_fill(batch["position_ids"] < 3, -100)
    own = [
        model(ids, labels=ids.index_fill(1, torch.arange(3), -100)).loss.item()
        for ids in (torch.tensor([one]) for one in INPUTS)
    ]
    np.testing.assert_allclose(
        hw.sink_ablation(model, [{**batch, "labels": labels}]).per_input("clean"), own, rtol=1e-4
    )


def test_a_length_sweep_labels_inputs_by_their_place_in_the_order_given():
    model, inputs = tiny("llama"), token_lists(5, 20, 5, 20, 20)
    for given, numbers in ((inputs, [1, 3, 4]), (iter([[], *inputs]), [2, 4, 5])):
        with pytest.warns(hw.HeadwalkWarning, match="2 inputs have fewer"):
            sweep = hw.length_sweep(model, given, lengths=[10, 20], per_input=True, progress=False)
        assert sweep.data["input"].values.tolist() == numbers
        expected = reference.statistics(model, [inputs[n] for n in (1, 3, 4)])["entropy"]
        np.testing.assert_allclose(sweep.per_input("entropy").sel(length=20), expected, rtol=1e-4)
