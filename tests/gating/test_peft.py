"""Gates beside a LoRA, whichever came first."""

import copy
import warnings

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from congater_audio import InputError, embed, load_gates, unwrap, wrap_transformer
from tests.gating.every_place import with_every_place
from tests.gating.zoo import DOMAINS, bare, gate_gradients, inputs_of, loss_of, run, with_gates

pytestmark = pytest.mark.filterwarnings("ignore:from_pretrained will restore")
either_order = pytest.mark.parametrize("gates_first", [True, False])


def with_lora(model, seed=0, **options):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def test_a_wrapped_peft_model_saves_adapter_and_gates(tmp_path):
    model = with_gates(with_lora(bare("whisper"), modules_to_save=["classifier"]))
    model.set_omega(device=1)
    with pytest.warns(UserWarning, match="load_gates"):
        model.save_pretrained(tmp_path)
    restored = load_gates(peft.PeftModel.from_pretrained(bare("whisper"), tmp_path), tmp_path)
    assert_close(run(restored, "whisper"), run(model, "whisper"))
    unwrap(model).save_pretrained(tmp_path / "bare")
    assert not (tmp_path / "bare/gates.json").exists()


def test_peft_trains_and_stores_gates_and_head_as_modules_to_save(tmp_path):
    model = with_lora(with_gates(bare("whisper")), modules_to_save=["congater", "classifier"])
    model.set_omega(device=0.8, place=0.3)
    output, embedding = embed(model, **inputs_of("whisper"))
    assert torch.equal(model.classifier(embedding), output.logits)
    assert all(gradient.any() for gradient in gate_gradients(model, loss_of(output.logits)))
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1).step()
    model.save_pretrained(tmp_path)
    restored = peft.PeftModel.from_pretrained(with_gates(bare("whisper")), tmp_path)
    restored.set_omega(model.get_omega())
    assert_close(run(restored, "whisper"), run(model, "whisper"))


def with_both(gates_first, gating=with_every_place, **options):
    model = bare("whisper")
    model = with_lora(gating(model), **options) if gates_first else gating(with_lora(model, **options))
    for weight in model.gate_parameters():
        weight.requires_grad_()
    return model


def trained(model, folder, resume=None, **options):
    clips = [{"input_features": clip, "labels": row} for row, clip in enumerate(inputs_of("whisper")["input_features"])]
    options |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "label_names": ["labels"]}
    arguments = transformers.TrainingArguments(folder, max_steps=4, save_steps=2, learning_rate=1e-2, **options)
    transformers.Trainer(model, arguments, train_dataset=clips, eval_dataset=clips).train(resume_from_checkpoint=resume)
    return model.eval()


def reloaded(folder):
    return load_gates(peft.PeftModel.from_pretrained(bare("whisper"), folder), folder)


@either_order
def test_trainer_resumes_the_gates_and_keeps_the_best(gates_first, tmp_path):
    def untrained(model):
        wrap_transformer(model, DOMAINS).set_omega(device=0.8, place=0.3)
        return model

    whole, halfway = trained(with_both(gates_first), tmp_path / "whole"), tmp_path / "whole/checkpoint-2"
    resumed = trained(with_both(gates_first, untrained), tmp_path / "resumed", resume=str(halfway))
    assert_close(run(resumed, "whisper"), run(whole, "whisper"), atol=1e-4, rtol=0)

    highest_loss = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    best = trained(with_both(gates_first), tmp_path / "best", load_best_model_at_end=True, **highest_loss)
    assert_close(run(best, "whisper"), run(reloaded(halfway), "whisper"), atol=1e-5, rtol=0)
    assert not torch.allclose(best.gate_parameters()[0], whole.gate_parameters()[0], atol=1e-3)


@either_order
def test_save_pretrained_stores_gates_of_every_kind(gates_first, tmp_path):
    model = copy.deepcopy(with_both(gates_first, modules_to_save=["classifier"]))
    model.save_pretrained(tmp_path)
    assert_close(run(reloaded(tmp_path), "whisper"), run(model, "whisper"))


def test_only_an_adapter_that_is_reloaded_brings_its_gates(tmp_path):
    with_both(False).save_pretrained(tmp_path)
    model = wrap_transformer(with_lora(bare("whisper")), DOMAINS)
    weight = model.gate_parameters()[0]
    model.load_adapter(tmp_path, "another")
    assert not weight.any()
    model.load_adapter(tmp_path, "default")
    assert weight.any() and weight is model.gate_parameters()[0]
    with pytest.raises(InputError, match="other blocks"):
        wrap_transformer(with_lora(bare("whisper")), DOMAINS, blocks=[-1]).load_adapter(tmp_path, "default")


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["classifier", "conv1"]}], ids=str)
def test_gates_over_a_lora_fit_the_models_that_compute_the_same(options, tmp_path):
    def adapted(seed=0):
        model = with_lora(bare("whisper"), seed, **options)
        for name, weight in model.named_parameters():
            if "modules_to_save" in name:
                weight.data.neg_()
        return model

    model = with_every_place(adapted())
    model.save_gates(tmp_path)
    with warnings.catch_warnings(action="error"):
        for same in (adapted(), adapted().merge_and_unload()):
            assert_close(run(load_gates(same, tmp_path), "whisper"), run(model, "whisper"), atol=1e-4, rtol=0)
        load_gates(adapted().bfloat16(), tmp_path)
    for other in (bare("whisper"), adapted(seed=1)):
        with pytest.raises(InputError, match="over a LoRA"):
            load_gates(other, tmp_path)


def test_gates_saved_without_a_lora_warn_on_one_unless_it_is_untrained(tmp_path):
    with_every_place(bare("whisper")).save_gates(tmp_path)
    with pytest.warns(UserWarning, match="without this model's adapter"):
        load_gates(with_lora(bare("whisper")), tmp_path)
    with warnings.catch_warnings(action="error"):
        untrained = peft.get_peft_model(bare("whisper"), peft.LoraConfig(r=2, target_modules=["q_proj"]))
        load_gates(untrained, tmp_path).save_gates(tmp_path)
        load_gates(bare("whisper"), tmp_path)
