"""Resuming and merging notice whatever would change the numbers."""

import random
import warnings
from unittest.mock import patch

import peft
import pytest
import reference
import torch
from edit_cases import random_routing
from models import padded, tiny, token_lists
from torch.utils.data import DataLoader

import headwalk as hw
from headwalk.run.state import RunState

INPUTS = token_lists(10, 11, 30, 12, 13, 14)


def run(model, checkpoint=None, inputs=INPUTS, **options):
    return hw.profile(model, inputs, batch_size=2, progress=False, checkpoint=checkpoint, **options)


def stop_early(model, checkpoint, **options):
    def stream():
        yield from INPUTS[:4]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(model, checkpoint, stream(), **options)


def with_lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(tiny("llama"), config).eval()


def hook(model, change):
    return model.model.layers[0].register_forward_hook(lambda module, args, output: change(output))


def test_a_changed_model_is_refused_and_the_checkpoint_still_serves(tmp_path):
    model, path = with_lora(), tmp_path / "kept"
    inner = model.get_base_model()
    stop_early(model, path)
    content = path.read_bytes()
    own = inner.model.layers[0].mlp.forward

    def off_if_long(x):
        return own(x) * (x.shape[1] < 20)

    changes = [
        ("adapters", model.disable_adapter),
        ("bfloat16", lambda: torch.autocast("cpu", torch.bfloat16)),
        ("hooks", lambda: hook(inner, lambda output: output + 0.002)),
        ("finished batch", lambda: patch.object(inner.model.layers[1].self_attn, "scaling", 0.41)),
        # This one shows only in a long input.
        ("finished batch", lambda: patch.object(inner.model.layers[0].mlp, "forward", off_if_long)),
    ]
    for cause, change in changes:
        with change(), pytest.raises(hw.FileError, match=cause):
            run(model, path)
    inner.config.rms_norm_eps, eps = 0.1, inner.config.rms_norm_eps
    with pytest.raises(hw.FileError, match="rms_norm_eps"):
        run(model, path)
    inner.config.rms_norm_eps = eps
    assert path.read_bytes() == content
    reference.assert_same(run(model, path), run(model))


def test_a_run_resumes_at_another_batch_size_and_from_a_moved_folder(tmp_path):
    model, sizes = tiny("llama"), []

    def forward(model, batch):
        sizes.append(len(batch["input_ids"]))
        if len(sizes) in (2, 5):
            raise MemoryError
        return model(**batch)

    options = dict(checkpoint=tmp_path / "kept", forward=forward, per_input=True, progress=False)
    for size in (3, 1):
        with pytest.raises(MemoryError):
            hw.profile(model, INPUTS, batch_size=size, **options)
    model.name_or_path = "./elsewhere"
    reference.assert_matches(hw.profile(model, INPUTS, **options), reference.statistics(model, INPUTS))
    assert sizes == [3, 3, 3, 1, 1, 3, 2]


def test_a_hooks_strength_and_a_statistics_cast_or_shared_settings_are_noticed():
    model, reports = tiny("llama"), []
    for strength in (1.5, 3.0):
        with model.model.layers[0].register_forward_hook(
            lambda module, args, output, by=strength: output * by
        ):
            reports.append(run(model))
    with pytest.raises(hw.InputError, match="hooks differed"):
        reports[0].merge(reports[1])

    class Along(hw.Statistic):
        power = 1

        def __init__(self, direction):
            self.direction = direction

        def update(self, connection):
            self.direction = self.direction.to(connection.x)
            return {"along": (connection.x @ self.direction).mean(1) ** self.power}

    direction = torch.randn(32, dtype=torch.float64)
    first = run(model, stats=(reused := Along(direction)))
    assert first.merge(run(model, stats=reused), allow_shared_inputs=True).protocol["inputs"] == 12
    with pytest.raises(hw.InputError, match="direction"):
        first.merge(run(model, stats=Along(-direction)))
    Along.power = 2
    with pytest.raises(hw.InputError, match="power: 1 and 2"):
        first.merge(run(model, stats=reused))


def test_batches_that_are_not_tensors_are_compared_too(tmp_path):
    def forward(model, batch):
        return model(torch.tensor([batch["row"]]))

    model, batches = tiny("llama"), [{"row": ids} for ids in INPUTS]
    run(model, tmp_path / "kept", batches, forward=forward)
    with pytest.raises(hw.FileError, match="inputs"):
        run(model, tmp_path / "kept", [*batches[:-1], batches[0]], forward=forward)


class TopK(hw.Statistic):
    def __init__(self, k):
        super().__init__()
        self.k, self.calls = k, 0

    def update(self, connection):
        self.calls += 1
        top = connection.pattern().topk(self.k).values.sum(-1).amax(-1)
        return {"top": top, "noise": torch.rand(len(top))}


class Wrapped(hw.Statistic):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def update(self, connection):
        return {"value": self.function(connection)}


def along(direction):
    return Wrapped(lambda connection: (connection.x @ direction).mean(1))


def test_a_users_statistics_are_told_apart_by_their_settings(tmp_path):
    model, reused = tiny("llama"), TopK(3)
    for first, second in ((TopK(3), TopK(5)), (along(torch.ones(32)), along(torch.arange(32.0)))):
        with pytest.raises(hw.InputError, match="differ in their statistics' settings"):
            run(model, stats=first).merge(run(model, stats=second))
    assert (
        run(model, stats=along(torch.ones(32)))
        .merge(run(model, stats=along(torch.ones(32))), allow_shared_inputs=True)
        .protocol["inputs"]
        == 12
    )
    stop_early(model, tmp_path / "kept", stats=reused)
    with pytest.raises(hw.FileError, match="k: 3 and 5"):
        run(model, tmp_path / "kept", stats=TopK(5))
    # Neither its count of calls nor its random key makes it another statistic.
    resumed, fresh = run(model, tmp_path / "kept", stats=reused), run(model, stats=TopK(3))
    reference.assert_same(resumed, fresh, ["top"])
    assert resumed.merge(fresh, allow_shared_inputs=True).protocol["settings"] == [{"k": "3"}]


def test_merging_two_models_of_one_name_is_refused():
    model = with_lora()
    first = run(model)
    with warnings.catch_warnings(action="error"):
        assert not first.merge(run(with_lora()), allow_shared_inputs=True).protocol["notes"]
    with model.disable_adapter():
        others = {"configuration": run(model)}
    with hook(model.get_base_model(), lambda output: output * 2):
        others["hooks"] = run(model)
    model(**padded(INPUTS)).logits.square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    others["weights"] = run(model)
    for cause, other in others.items():
        with pytest.raises(hw.InputError, match=f"its {cause} differed"):
            first.merge(other)


def flipped(content, generator):
    damaged = bytearray(content)
    damaged[generator.randrange(len(content))] ^= 1 << generator.randrange(8)
    return bytes(damaged)


def test_one_flipped_bit_is_refused(tmp_path):
    model, generator = tiny("llama"), random.Random(0)
    stop_early(model, tmp_path / "kept", per_input=True)
    content = (tmp_path / "kept").read_bytes()
    for _ in range(400):
        with pytest.raises(hw.FileError):
            RunState.from_bytes(flipped(content, generator), "kept")
    random_routing(model)[0].save(tmp_path / "routing")
    content = (tmp_path / "routing").read_bytes()
    (tmp_path / "routing").write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    with pytest.raises(hw.FileError, match="damaged"):
        hw.CrossHeadRouting.load(tmp_path / "routing", model)


def test_mean_ablation_over_a_data_loader_resumes_and_merges(tmp_path):
    model = tiny("llama")

    def ablating(inputs):
        loader = DataLoader(inputs, batch_size=2, shuffle=True, collate_fn=padded)
        return hw.intervene(model, hw.AblateHeads([1], mode="mean", reference=loader))

    with ablating(INPUTS):
        stop_early(model, tmp_path / "kept")
        whole = run(model)
    with ablating(INPUTS):
        resumed = run(model, tmp_path / "kept")
    reference.assert_same(resumed.merge(whole, allow_shared_inputs=True), whole)
    with ablating(INPUTS[1:]), pytest.raises(hw.InputError, match="edits"):
        run(model).merge(whole)
