"""Routes that are meant to learn do so and are kept, or the run stops."""

import copy
import pickle

import peft
import pytest
import torch
import transformers as tf
from api.test_training import INPUTS, collate, train
from models import tiny
from torch.optim.optimizer import _global_optimizer_post_hooks

import headwalk as hw

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory", "ignore:Could not find a config")
IDS = torch.tensor(INPUTS[:1])


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))


def has_learned(routing):
    return bool(routing.gates["0"].bias.any())


@pytest.mark.parametrize("is_frozen", [True, False])
def test_routes_that_the_trainer_does_not_know_of_are_refused(tmp_path, is_frozen):
    model = tiny("llama").requires_grad_(not is_frozen)
    routing = hw.CrossHeadRouting(model)
    with pytest.raises(hw.InputError, match=r"model\.routing = routing"), hw.intervene(model, routing):
        train(model, tmp_path, max_steps=1)
    model.routing = routing
    with hw.intervene(model, routing):
        train(model, tmp_path, max_steps=1)
    assert has_learned(routing) and not _global_optimizer_post_hooks


@pytest.mark.parametrize("learns", [True, False])
def test_routes_that_peft_froze_are_refused_until_the_user_says_what_is_meant(tmp_path, learns):
    base = tiny("llama")
    routing = base.routing = hw.CrossHeadRouting(base)
    model = with_lora(base)
    with pytest.raises(hw.InputError, match="frozen along with the model"), hw.intervene(model, routing):
        train(model, tmp_path, max_steps=1)
    with hw.intervene(model, routing.requires_grad_(learns)):
        train(model, tmp_path, max_steps=1)
    assert has_learned(routing) == learns


def routed_lora():
    model = with_lora(tiny("llama"))
    model.routing = hw.CrossHeadRouting(model)
    return model


def test_a_peft_run_keeps_its_routes_in_each_checkpoint_and_resumes(tmp_path):
    def trained(**options):
        model = routed_lora()
        with hw.intervene(model, model.routing):
            train(model, tmp_path, save_strategy="steps", save_steps=2, **options)
        return list(model.routing.parameters())

    whole = trained()
    saved = hw.CrossHeadRouting.load(tmp_path / "checkpoint-4" / "routes.safetensors", routed_lora())
    assert has_learned(saved)
    torch.testing.assert_close(list(saved.parameters()), whole)
    torch.testing.assert_close(trained(resume=str(tmp_path / "checkpoint-2")), whole)
    (tmp_path / "checkpoint-2" / "routes.safetensors").unlink()
    with pytest.raises(hw.FileError, match="start again from zero"):
        trained(resume=str(tmp_path / "checkpoint-2"))


def test_the_best_checkpoint_of_a_peft_run_comes_back_with_its_own_routes(tmp_path):
    model, data = routed_lora(), [{"input_ids": ids} for ids in INPUTS]
    # The highest loss counts as the best, so the best checkpoint is not the last.
    arguments = tf.TrainingArguments(
        str(tmp_path), max_steps=2, learning_rate=1e-3, save_steps=1, eval_strategy="steps", eval_steps=1,
        load_best_model_at_end=True, greater_is_better=True, use_cpu=True, disable_tqdm=True, report_to="none",
    )  # fmt: skip
    with hw.intervene(model, model.routing):
        tf.Trainer(model, arguments, collate, data, data).train()
    first = hw.CrossHeadRouting.load(tmp_path / "checkpoint-1" / "routes.safetensors", model)
    assert all(map(torch.equal, first.parameters(), model.routing.parameters()))


def loop(how):
    model = tiny("llama")
    routing = hw.CrossHeadRouting(model).requires_grad_(how != "frozen")
    first, second = (torch.optim.SGD(part.parameters(), 0.01) for part in (model, routing))
    for _ in range(7):
        with hw.intervene(model, routing):
            model(IDS, labels=IDS).loss.backward()
        if how != "long accumulation":
            first.step()
        if how == "a second optimiser":
            second.step()
        if how == "by hand":
            for parameter in routing.parameters():
                parameter.data -= 0.01 * parameter.grad
                parameter.grad.zero_()
    return routing


def test_an_optimiser_that_lacks_the_routes_is_refused():
    with pytest.raises(hw.InputError, match=r"Give routing\.parameters\(\) to the optimiser"):
        loop("forgotten")


@pytest.mark.parametrize("how", ["a second optimiser", "by hand", "frozen", "long accumulation"])
def test_routes_that_are_trained_or_frozen_on_purpose_run(how):
    assert has_learned(loop(how)) == (how in ("a second optimiser", "by hand"))


@pytest.mark.parametrize("how", ["a second optimiser", "frozen"])
def test_routes_can_be_copied_in_the_middle_of_training(how):
    routing = loop(how)
    for twin in (copy.deepcopy(routing), pickle.loads(pickle.dumps(routing))):
        assert repr(twin) == repr(routing)
