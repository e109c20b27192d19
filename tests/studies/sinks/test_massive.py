import numpy as np
import pytest
import reference
import torch
from edit_reference import assert_close
from models import HOSTS, in_host, logits_of, packed, padded, tiny, tiny_tokenizer

import headwalk as hw

INPUTS = [[9, 5, 6, 9, 7], [4, 8, 9], [5, 6, 7, 8, 9, 3, 4]]


def planted():
    model = tiny("llama")
    model.model.embed_tokens.weight.data[9, [3, 20]] = torch.tensor([900.0, -500.0])
    return model


@pytest.mark.parametrize("host", HOSTS)
def test_residual_is_the_stream_entering_the_block(host):
    model = tiny("gpt2")
    hosted = in_host(model, host)
    with hw.intervene(hosted, hw.ScaleToken(1, 3.0, dims=[4], layers=1)), hw.capture(hosted) as run:
        logits_of(hosted, padded(INPUTS))
    for row, ids in enumerate(INPUTS):
        first, second = (layer.residual for layer in reference.dense_layers(model, ids))
        second[1, 4] *= 3
        assert_close(
            torch.stack([run[n].residual[row, : len(ids)] for n in (0, 1)]), torch.stack([first, second])
        )


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("inputs, batch_size", [(INPUTS, 1), (INPUTS, None), (packed([INPUTS])[0], None)])
def test_the_table_is_the_dense_one(host, inputs, batch_size):
    model = planted()
    table = hw.massive_activations(
        in_host(model, host),
        inputs,
        min_ratio=100,
        tokenizer=tiny_tokenizer(),
        batch_size=batch_size,
        progress=False,
    )
    assert len(table) == 8 and set(table["token"]) == {"w9"} and table.attrs["inputs"] == 3
    streams = [[layer.residual for layer in reference.dense_layers(model, ids)] for ids in INPUTS]
    for row in table.itertuples():
        places = {0: [(0, 0)], 2: [(0, 3), (1, 2), (2, 4)]}[row.position]
        values = np.array([streams[n][row.layer][i, row.dim] for n, i in places])
        medians = np.array([streams[n][row.layer].abs().median() for n, _ in places])
        assert row.occurrences == len(places) and row.dim in (3, 20)
        np.testing.assert_allclose(
            [row.value, row.ratio], [values.mean(), (abs(values) / medians).mean()], 1e-4
        )


def test_scaling_what_it_names_removes_them():
    model, options = planted(), dict(min_ratio=100, progress=False)
    dims = hw.massive_activations(model, INPUTS, layers=0, **options)["dim"]
    with hw.intervene(model, hw.ScaleToken(hw.matching(9), 0.0, dims=dims, layers=0)):
        table = hw.massive_activations(model, INPUTS, **options)
    assert table.empty and "dim" in table


def test_an_image_is_tabled_by_position():
    model = tiny("vit")
    model.vit.embeddings.position_embeddings.data[0, 4, 7] = 5000
    table = hw.massive_activations(model, torch.randn(3, 3, 12, 12), progress=False)
    assert table[["layer", "position", "dim", "occurrences"]].values.tolist() == [[0, 4, 7, 3], [1, 4, 7, 3]]


@pytest.mark.parametrize("experiment", [hw.massive_activations, hw.sink_tokens])
def test_a_table_treats_its_inputs_as_a_report_does(experiment):
    with pytest.warns(hw.HeadwalkWarning, match="1 empty input"):
        assert experiment(planted(), [*INPUTS, []], progress=False).attrs["inputs"] == 3
    model = planted()
    model.config.pad_token_id = 0
    padded = experiment(model, [[9, 5, 6, 7, 8], [4, 8, 9, 0, 0]], progress=False)
    assert padded.equals(experiment(model, [[9, 5, 6, 7, 8], [4, 8, 9]], progress=False))
