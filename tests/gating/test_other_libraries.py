"""A wrapped model in transformers' and peft's own workflows, and under DDP."""

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from congater_audio import InputError, embed, get_omega, load_gates, set_omega, unwrap, use_omega
from tests.gating.zoo import bare, gate_gradients, gated, inputs_of, loss_of, noise, run, with_gates

pytestmark = pytest.mark.filterwarnings("ignore:from_pretrained will restore")


def turned_up(name):
    model = gated(name)
    model.set_omega(device=0.8, place=0.3)
    return model


def test_the_pipeline_follows_the_dial():
    model, extractor, wave = gated("wav2vec2"), transformers.Wav2Vec2FeatureExtractor(), noise(400).numpy()
    classify = transformers.pipeline("audio-classification", model=model, feature_extractor=extractor, device="cpu")
    scores = []
    for omega in (0, 1):
        model.set_omega(device=omega)
        scores.append([result["score"] for result in classify(wave)])
        logits = model(**extractor(wave, sampling_rate=16000, return_tensors="pt")).logits[0]
        assert scores[-1] == pytest.approx(logits.softmax(0).sort(descending=True).values.tolist(), abs=1e-5)
    assert scores[0] != pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize("name", ["ast", "wav2vec2", "whisper", "clap", "conformer-encoder"])
def test_save_pretrained_stores_the_gates_and_says_how_to_get_them_back(name, tmp_path):
    model = turned_up(name)
    with pytest.warns(UserWarning, match="load_gates"):
        model.save_pretrained(tmp_path)
    restored = type(model).from_pretrained(tmp_path)
    assert_close(run(restored, name), run(bare(name), name))
    assert_close(run(load_gates(restored, tmp_path), name), run(model, name))


def test_save_pretrained_does_not_upload_without_the_gates(tmp_path, monkeypatch):
    model = gated("ast")
    monkeypatch.setattr(type(model), "save_pretrained", lambda *_, **__: pytest.fail("it went on to upload"))
    with pytest.raises(InputError, match="push_to_hub"):
        model.save_pretrained(tmp_path, push_to_hub=True)


def trained(model, name, folder, resume=None):
    inputs = inputs_of(name)
    clips = [{key: batch[row] for key, batch in inputs.items()} | {"labels": row} for row in range(3)]
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, learning_rate=1e-2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    transformers.Trainer(model, arguments, train_dataset=clips).train(resume_from_checkpoint=resume)
    return model.eval()


@pytest.mark.parametrize("name", ["wav2vec2", "ast"])
def test_trainer_trains_checkpoints_and_resumes_the_gates(name, tmp_path):
    model = trained(turned_up(name), name, tmp_path / "whole")
    assert not any(map(torch.equal, model.gate_parameters(), gated(name).gate_parameters()))
    resumed = trained(turned_up(name), name, tmp_path / "resumed", resume=str(tmp_path / "whole/checkpoint-2"))
    assert_close(resumed.gate_parameters(), model.gate_parameters(), atol=1e-4, rtol=1e-4)
    last = tmp_path / "whole/checkpoint-4"
    assert_close(run(load_gates(type(model).from_pretrained(last), last), name), run(model, name))


def test_init_weights_passes_the_gates_by():
    model = gated("wav2vec2")
    model.init_weights()
    model.apply(model._init_weights)
    assert all(map(torch.equal, model.gate_parameters(), gated("wav2vec2").gate_parameters()))


def with_lora(model, **options):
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
    model = with_lora(turned_up("whisper"), modules_to_save=["congater", "classifier"])
    output, embedding = embed(model, **inputs_of("whisper"))
    assert torch.equal(model.classifier(embedding), output.logits)
    assert all(gradient.any() for gradient in gate_gradients(model, loss_of(output.logits)))
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1).step()
    model.save_pretrained(tmp_path)
    restored = peft.PeftModel.from_pretrained(turned_up("whisper"), tmp_path)
    assert_close(run(restored, "whisper"), run(model, "whisper"))


def test_gates_trained_beside_lora_load_on_the_bare_backbone(tmp_path):
    with_lora(turned_up("whisper")).save_gates(tmp_path)
    assert torch.equal(run(load_gates(bare("whisper"), tmp_path), "whisper"), run(turned_up("whisper"), "whisper"))


def test_ddp_trains_one_domain_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(gated("vit"), find_unused_parameters=True)
        for domain in get_omega(model):
            with use_omega(model, {domain: 1}):
                loss_of(embed(model, **inputs_of("vit"))[0]).backward()
            assert all(parameter.grad.any() for parameter in model.module.gate_parameters(domain))
        set_omega(model, device=0.5)
        assert torch.equal(embed(model, **inputs_of("vit"))[1], embed(model.module, **inputs_of("vit"))[1])
    finally:
        torch.distributed.destroy_process_group()
