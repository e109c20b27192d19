"""Users' statistics that share the sweep, as the built-in ones do."""

import gc
import weakref

import numpy as np
import pytest
import reference
import torch
from graph_models import Net, random_graphs
from models import padded, tiny, token_lists

import headwalk as hw

MODEL = tiny("llama")
INPUTS = token_lists(30, 11)


class Reach(hw.Statistic):
    def plan_sums(self, at):
        def distance(tile):
            gap = tile.of_rows(at.query_positions)[:, :, None] - tile.of_keys(at.key_positions)[:, None]
            return (tile.pattern * gap.abs()[:, None]).sum(-1)

        by_row = at.row_sums(distance, additive=True)
        return lambda: {"reach": at.total(by_row())}


class RootReach(Reach):
    def finish_sums(self, sums):
        return {"root": sums.mean("reach").sqrt(), "rows": sums.rows}


def run(*stats, **options):
    return hw.profile(MODEL, INPUTS, stats=stats, per_input=True, progress=False, **options)


def dense_reach(inputs, rows=slice(None)):
    def of_layer(A):
        places = torch.arange(A.shape[-1])
        return (A * (places[:, None] - places).abs()).sum(-1)[:, rows].mean(-1)

    return np.array([[of_layer(layer.A) for layer in reference.dense_layers(MODEL, ids)] for ids in inputs])


@pytest.mark.parametrize("rows", [slice(None), slice(1, None), slice(-2, None)])
def test_it_follows_padding_and_queries(rows):
    with hw.watch(MODEL, stats=[hw.Sinks(), Reach(queries=rows)], per_input=True) as probe:
        MODEL(**padded(INPUTS, "left"))
    reference.assert_matches(probe.report(), {"reach": dense_reach(INPUTS, rows)})
    assert probe.report()["reach"].dims == ("layer", "head")


def test_it_follows_decoding_and_finishes_its_own_sums():
    with hw.watch(MODEL, stats=RootReach(), per_input=True) as probe:
        output = MODEL.generate(torch.tensor(token_lists(6, 6)), max_new_tokens=5)
    reference.assert_matches(probe.report(), {"root": dense_reach(output[:, :-1].tolist()) ** 0.5})
    assert (probe.report()["rows"] == 10).all()


def test_it_is_sampled_under_max_rows_and_gets_an_error():
    exact, sampled = run(RootReach()), run(RootReach(), max_rows=12)
    error = sampled.sampling_error("root")
    assert sampled.protocol["rows"] == "sampled" and (error > 0).all()
    assert (abs(sampled["root"] - exact["root"]) < 5 * error).all()


def test_it_adds_up_a_sparse_layers_edges():
    class ByUpdate(hw.Statistic):
        def update(self, connection):
            gap = connection.key_positions[:, :, None] - connection.key_positions[:, None]
            by_row = (connection.pattern() * gap.abs()[:, None]).sum(-1)
            return {"dense": by_row.sum(-1) / connection.query_mask.sum(-1, keepdim=True)}

    report = hw.profile(Net("gat"), random_graphs(6, 9), stats=[Reach(), ByUpdate()], progress=False)
    np.testing.assert_allclose(report["reach"], report["dense"], rtol=1e-5)


def test_a_sparse_layer_refuses_a_function_that_may_need_whole_rows():
    class Strongest(hw.Statistic):
        def plan_sums(self, at):
            by_row = at.row_sums(lambda tile: tile.pattern.amax(-1))
            return lambda: {"strongest": at.total(by_row())}

    assert (run(Strongest())["strongest"] < 1).all()
    with pytest.raises(hw.NotApplicableError, match=r"Strongest does not apply.*additive=True"):
        hw.profile(Net("gat"), random_graphs(6, 9), stats=Strongest(), progress=False)


def test_it_takes_a_connection_too():
    with hw.capture(MODEL) as captured:
        MODEL(**padded(INPUTS))
    np.testing.assert_allclose(Reach().update(captured[1])["reach"], dense_reach(INPUTS)[:, 1], rtol=1e-5)


def test_a_function_that_refers_to_its_measurement_keeps_no_layer_alive():
    seen = []

    class Watched(Reach):
        def plan_sums(self, at):
            seen.append(weakref.ref(at))
            return super().plan_sums(at)

    gc.disable()
    try:
        run(Watched())
        assert seen and all(at() is None for at in seen)
    finally:
        gc.enable()


def test_update_wins_in_a_subclass_of_a_built_in_statistic():
    class Doubled(hw.Sinks):
        def update(self, connection):
            return {"doubled": 2 * super().update(connection)["entropy"]}

    report = run(hw.Sinks(), Doubled(threshold=0.5))
    np.testing.assert_allclose(report["doubled"], 2 * report["entropy"], rtol=1e-5)
    assert report.protocol["statistics"][1] == "Doubled(threshold=0.5)"
    with pytest.raises(hw.UnsupportedModelError, match="overrides update"), hw.watch(MODEL, stats=Doubled()):
        MODEL.generate(torch.tensor(INPUTS[:1]), max_new_tokens=2)


def mass(tile):
    return tile.pattern.sum(-1)


def planned(function, after):
    def plan_sums(self, at):
        by_row = at.row_sums(function)
        return lambda: after(at, by_row())

    return {"plan_sums": plan_sums}


@pytest.mark.parametrize(
    "cause, methods",
    [
        ("must return a function", {"plan_sums": lambda self, at: {}}),
        ("has not run yet", {"plan_sums": lambda self, at: at.row_sums(mass)()}),
        (
            r"\[batch, \*shape, row\]",
            planned(lambda tile: mass(tile).mT, lambda at, rows: {"a": at.total(rows)}),
        ),
        ("dict of tensors", planned(mass, lambda at, rows: at.total(rows))),
        ("one value per input", planned(mass, lambda at, rows: {"a": rows.sum()})),
        ("non-finite", planned(mass, lambda at, rows: {"a": at.total(rows) * torch.nan})),
        ("finish_sums must return", {"plan_sums": Reach.plan_sums, "finish_sums": lambda self, sums: None}),
    ],
)
def test_a_misbehaving_one_is_told_why(cause, methods):
    with pytest.raises(hw.InputError, match=cause):
        run(type("Mine", (hw.Statistic,), methods)())


def test_a_report_holds_each_statistics_options_as_data():
    report = run(hw.Sinks(threshold=0.5, prefix="a_"), hw.Energy(keys=0), Reach(queries=-1))
    usual = {"is_built_in": True, "prefix": "", "queries": None}
    assert report.protocol["statistic_options"] == [
        usual | {"name": "Sinks", "threshold": 0.5, "prefix": "a_"},
        usual | {"name": "Energy", "basis": "residual", "keys": "0"},
        usual | {"name": "Reach", "is_built_in": False, "queries": "-1"},
    ]
