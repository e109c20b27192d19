"""Metrics of the whole set, against scikit-learn on dense float64 outputs."""

import numpy as np
import pytest
import torch
from edit_cases import spec
from graph_models import Net, dense_run, random_graphs
from matplotlib.figure import Figure
from models import tiny, token_lists
from sklearn import metrics
from torch_geometric.nn import global_mean_pool

import headwalk as hw
from headwalk.studies.metrics import whole_set

SKLEARN = {"roc_auc": metrics.roc_auc_score, "average_precision": metrics.average_precision_score}
NET, RESAMPLES = Net("gps"), 20
GRAPHS = random_graphs(*range(5, 19))
for number, graph in enumerate(GRAPHS):
    # The second task misses labels, and the third has no positive.
    graph.y = torch.tensor([[number % 2, torch.nan if number % 4 == 0 else number % 3 == 0, 0]])
LABELS = torch.cat([graph.y for graph in GRAPHS]).numpy()
pytestmark = pytest.mark.filterwarnings("ignore:.*(is no sink in|are left out|some task lacks|too narrow)")


def pooled(model, batch):
    return global_mean_pool(model(batch.x, batch.edge_index, batch.edge_attr, batch.batch), batch.batch)[
        :, :3
    ]


def ablation(metric, graphs=GRAPHS, **options):
    return hw.sink_ablation(
        NET, graphs, metric=metric, **{"forward": pooled, "modes": "drop", "progress": False} | options
    )


def dense_outputs(nodes=None, **place):
    edits = [[]] * len(GRAPHS) if nodes is None else [[spec("drop", keys=[int(n)], **place)] for n in nodes]
    return np.array(
        [dense_run(NET, *pair)[0].mean(0)[:3].numpy() for pair in zip(GRAPHS, edits, strict=True)]
    )


def draws(inputs, seed=0, resamples=RESAMPLES):
    generator = np.random.default_rng(seed)
    return [np.arange(inputs), *(generator.integers(inputs, size=inputs) for _ in range(resamples))]


def as_in_ogb(name, outputs, labels):
    pairs = [
        (truth[~np.isnan(truth)], scores[~np.isnan(truth)])
        for truth, scores in zip(labels.T, outputs.T, strict=True)
    ]
    values = [SKLEARN[name](*pair) for pair in pairs if len(set(pair[0])) == 2]
    return np.mean(values) if values else np.nan


def assert_bootstrap(result, key, values):
    np.testing.assert_allclose(result[key].item(), values[0], atol=1e-6)
    np.testing.assert_allclose(result.stderr(key).item(), np.nanstd(values[1:], ddof=1), atol=1e-6)
    np.testing.assert_allclose(
        result.interval(key, confidence=0.8).values.flatten(),
        np.nanpercentile(values[1:], [10, 90]),
        atol=1e-6,
    )


@pytest.mark.parametrize("name", SKLEARN)
def test_the_paired_bootstrap_matches_scikit_learn_on_dense_outputs(name, monkeypatch):
    metric = hw.set_metric(name, resamples=RESAMPLES)
    result = ablation(metric, controls=["random", "degree"], seed=3)
    outputs = {key: dense_outputs(result[f"{key}_position"].values) for key in ("sink", "random", "degree")}
    found = {
        key: np.array([as_in_ogb(name, part[draw], LABELS[draw]) for draw in draws(14, 3)])
        for key, part in (outputs | {"clean": dense_outputs()}).items()
    }
    found |= {"excess": found["sink"] - found["random"], "degree_effect": found["degree"] - found["clean"]}
    for key, values in found.items():
        assert_bootstrap(result, key, values)
    assert found["excess"].std() > 0 and result.count("excess") == 14
    notes = " ".join(result.protocol["notes"])
    assert "4 of 42 labels are NaN" in notes and "1 of 3 tasks lack a class" in notes
    monkeypatch.setattr(whole_set, "_DRAWS_AT_ONCE", 50)
    assert ablation(metric, controls=["random", "degree"], seed=3, batch_size=4).data.identical(result.data)


@pytest.mark.parametrize("name", SKLEARN)
@pytest.mark.parametrize("classes", [1, 2, 4])
def test_ties_and_classes_match_scikit_learn(name, classes):
    torch.manual_seed(classes)
    # Whole logits give many ties.
    outputs, labels = torch.randint(3, (40, classes)).double(), torch.arange(40) % max(2, classes)
    outputs = outputs if classes < 3 else (outputs + torch.rand(40, classes))[torch.arange(40) % 13]
    values, _ = whole_set.bootstrap(hw.set_metric(name, resamples=4), [outputs], labels, 0)
    truth = labels[:, None] == (torch.arange(classes) if classes > 2 else 1)
    scores = outputs if classes == 1 else outputs.softmax(1)[:, -truth.shape[1] :]
    expected = [
        as_in_ogb(name, scores[draw].numpy(), truth[draw].double().numpy()) for draw in draws(40, 0, 4)
    ]
    np.testing.assert_allclose(values[:, 0], expected, rtol=1e-12)


@pytest.mark.parametrize("positives", [1, 3])
def test_resamples_with_one_class_are_counted_and_too_many_give_no_interval(positives):
    labels = (torch.arange(14) < positives).long()

    def own(outputs, labels):
        if not labels.any():
            raise ValueError("One class.")
        return (outputs[labels == 1, None] > outputs[labels == 0]).double().mean()

    def read(output, batch):
        return output[:, 0], labels[batch["input_index"]]

    lacking = sum(not labels[draw].any() for draw in draws(14, 0, 100))
    with pytest.warns(hw.HeadwalkWarning, match=f"undefined in {lacking} of 100 resamples"):
        named, by_hand = (
            ablation(hw.set_metric(score, read=read, resamples=100)) for score in ("roc_auc", own)
        )
    assert named["clean"] == pytest.approx(metrics.roc_auc_score(labels, dense_outputs()[:, 0]))
    np.testing.assert_allclose(named.interval("excess"), by_hand.interval("excess"), atol=1e-12)
    assert (
        bool(named.interval("excess").isnull().all())
        == bool(named.stderr("excess").isnull())
        == (positives == 1)
    )
    assert ("too many to give intervals" in " ".join(str(named).split())) == (positives == 1)


@pytest.mark.filterwarnings("ignore:.*shorter than min_length")
def test_a_function_of_ones_own_by_head_on_some_graphs(tmp_path):
    def rmse(outputs, labels):
        return ((outputs[:, 0] - labels[:, 0]) ** 2).mean() ** 0.5

    result = ablation(
        hw.set_metric(rmse, resamples=RESAMPLES), by="head", layers=1, min_length=9, batch_size=9
    )
    outputs = dense_outputs(result["sink_position"].values, layers=[1], heads=[2])[4:], dense_outputs()[4:]
    sink, clean = (np.array([rmse(part[draw], LABELS[4:][draw]) for draw in draws(10)]) for part in outputs)
    assert_bootstrap(type(result)(result.data.sel(head=2)), "sink_effect", sink - clean)
    result.save(tmp_path / "result.json")
    loaded = hw.Result.load(tmp_path / "result.json")
    assert loaded.interval("excess").equals(result.interval("excess")) and str(loaded) == str(result)
    assert "Change in rmse" in str(loaded) and "20 bootstrap resamples" in loaded.to_html()
    assert len(loaded.to_frame()) == 3 + 5 * 4 and loaded.per_input("has_sink").count() == 10
    assert loaded.plot("sink", others=[result], ax=Figure().subplots()).has_data()
    with pytest.raises(KeyError, match="no value for one input"):
        loaded.per_input("excess")


def test_a_name_alone_is_a_metric_and_its_plot_shows_the_bootstrap():
    result = ablation("roc_auc")
    assert result["clean"] == pytest.approx(as_in_ogb("roc_auc", dense_outputs(), LABELS))
    bar = result.plot(ax=Figure().subplots()).collections[0].get_segments()[0][:, 1]
    np.testing.assert_allclose(
        bar, np.percentile(result.data["sink_resamples"][:, 0] - result.data["clean_resamples"], [2.5, 97.5])
    )


def test_a_metric_of_scikit_learn_works_with_its_arguments_swapped():
    metric = hw.set_metric(lambda outputs, labels: metrics.r2_score(labels[:, 0], outputs[:, 0]), resamples=2)
    expected = metrics.r2_score(LABELS[:, 0], dense_outputs()[:, 0])
    assert ablation(metric)["clean"] == pytest.approx(expected, rel=1e-5)


def test_reading_a_texts_padding_is_refused():
    metric = hw.set_metric(
        "roc_auc", read=lambda logits, batch: (logits[:, -1, 0], batch["input_index"] % 2), resamples=2
    )
    with pytest.raises(hw.InputError, match="reads the logits at input 1's padding"):
        hw.sink_ablation(tiny("gpt2"), token_lists(9, 5, 7, 8), metric=metric, modes="drop", progress=False)


def reading(read):
    return ablation(hw.set_metric("roc_auc", read=read), batch_size=9)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: ablation("auc"), "'roc_auc' or 'average_precision'"),
        (lambda: hw.set_metric(metrics.r2_score), "takes y_true first"),
        (lambda: hw.set_metric("roc_auc", resamples=1), "at least 2"),
        (lambda: ablation("roc_auc", forward=None), r"outputs have shape \[161, 12\]"),
        (lambda: ablation("roc_auc", random_graphs(5, 6)), "no field y"),
        (lambda: ablation("roc_auc", GRAPHS[1:2]), "no task has both"),
        (lambda: reading(lambda out, batch: out), r"must return \(outputs, labels\)"),
        (
            lambda: reading(lambda out, batch: (out, 2 * batch.y - 1)),
            "from 0 to 1, or NaN for a missing one, not -1",
        ),
        (lambda: reading(lambda out, batch: (out[:, :2], batch.y)), "2 outputs but 3 labels"),
        (lambda: reading(lambda out, batch: (out / 0, batch.y)), "output is NaN or infinite"),
        (lambda: reading(lambda out, batch: (out @ out.T, batch.y[:, 0])), "one fixed length"),
        (lambda: ablation(hw.set_metric(lambda outputs, labels: outputs)), "one number for the whole set"),
        (
            lambda: ablation(hw.set_metric(lambda outputs, labels: labels.mean(), resamples=2)),
            "NaN or infinite on the whole",
        ),
        (
            lambda: hw.edge_effects(NET, GRAPHS, metric=hw.set_metric("roc_auc")),
            "only sink_ablation takes it",
        ),
    ],
)
def test_what_is_wrong_is_named(run, message):
    with pytest.raises(hw.InputError, match=message):
        run()
