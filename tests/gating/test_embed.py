"""embed."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from congater_audio import InputError, embed
from tests.gating.zoo import (
    BATCH,
    WIDTH,
    ZOO,
    bare,
    config_of,
    gate_gradients,
    gated,
    inputs_of,
    loss_of,
    main_tensor,
    noise,
    real_frames,
    run,
    snapshot,
    with_gates,
)


def turned_up(model):
    with_gates(model).set_omega(device=0.8, place=0.3)
    return model


def mean_of_first(states, lengths):
    return torch.stack([row[:length].mean(0) for row, length in zip(states, lengths, strict=True)])


@pytest.mark.parametrize("name", [name for name in ZOO if ZOO[name].head])
@pytest.mark.parametrize("wrap", [turned_up, lambda model: model], ids=["gated", "bare"])
def test_the_embedding_is_what_enters_the_head(name, wrap):
    model = wrap(bare(name))
    expected, before = run(model, name), snapshot(model)
    output, embedding = embed(model, **inputs_of(name))
    assert torch.equal(main_tensor(output), expected)
    assert torch.equal(model.get_submodule(ZOO[name].head)(embedding), main_tensor(output))
    assert snapshot(copy.deepcopy(model)) == before


@pytest.mark.parametrize("name", [name for name in ZOO if not ZOO[name].head])
def test_without_a_head_it_is_the_mean_over_real_frames(name):
    model, inputs = turned_up(bare(name)), inputs_of(name)
    output, embedding = embed(model, **inputs)
    states = main_tensor(output).transpose(0, ZOO[name].batch_axis)
    if name == "clap-encoder":
        expected = output.pooler_output
    elif len(inputs) == 1:
        expected = states.mean(1)
    else:  # the convolutions make 9, 7 and 4 frames of 400, 300 and 200 samples
        expected = mean_of_first(states, [9, 7, 4] if "input_values" in inputs else [8, 6, 4])
    assert_close(embedding, expected)
    assert all(gradient.any() for gradient in gate_gradients(model, loss_of(embedding)))


@pytest.mark.parametrize("grad", [True, False])
def test_a_mask_given_by_position_keeps_padding_out(grad):
    model, x = turned_up(bare("torch")), noise(BATCH, 8, WIDTH)
    with torch.set_grad_enabled(grad):
        assert_close(embed(model, x, None, ~real_frames(8))[1][2:], embed(model, x[2:, :4])[1])


def test_an_encoder_decoder_gives_its_encoders_states():
    model = turned_up(transformers.WhisperModel(config_of("whisper")).eval())
    output, embedding = embed(model, **inputs_of("whisper"), decoder_input_ids=torch.ones(BATCH, 2, dtype=torch.long))
    assert_close(embedding, output.encoder_last_hidden_state.mean(1))


class Tagger(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.classifier = encoder, nn.Linear(WIDTH, 2)
        self.before_head = lambda: None

    def forward(self, x):
        pooled = self.encoder(x).amax(1)
        self.before_head()
        return self.classifier(pooled)


def test_a_containers_own_head_counts():
    model, x = Tagger(turned_up(bare("torch"))), noise(BATCH, 8, WIDTH)
    assert torch.equal(embed(model, x)[1], model.encoder(x).amax(1))


def test_a_container_without_a_head_names_its_own_mask():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = turned_up(bare("torch"))

        def forward(self, x, padding_mask):
            return self.inner(x, src_key_padding_mask=padding_mask)

    states, embedding = embed(Encoder(), noise(BATCH, 8, WIDTH), ~real_frames(8))
    assert_close(embedding, mean_of_first(states, [8, 6, 4]))


def test_a_batch_first_model_around_sequence_first_blocks():
    class Turning(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = bare("torch-sequence-first")

        def forward(self, x):
            return self.inner(x.transpose(0, 1)).transpose(0, 1)

    states, embedding = embed(with_gates(Turning()), noise(BATCH, 8, WIDTH))
    assert_close(embedding, states.mean(1))


def test_a_replaced_head_is_followed():
    model = gated("vit")
    model.reset_classifier(2)
    logits, embedding = embed(nn.Sequential(model), inputs_of("vit")["x"])
    assert torch.equal(model.head(embedding), logits)


def test_one_thread_finishing_does_not_deafen_another():
    model, x = Tagger(bare("torch")), noise(BATCH, 8, WIDTH)
    second_inside, first_done, second = threading.Event(), threading.Event(), []

    def interleave():
        if threading.current_thread() is threading.main_thread():
            second.append(pool.submit(embed, model, x))
            assert second_inside.wait(60)
        else:
            second_inside.set()
            assert first_done.wait(60)

    model.before_head = interleave
    with ThreadPoolExecutor(1) as pool:
        expected = embed(model, x)[1]
        first_done.set()
    assert torch.equal(second[0].result()[1], expected)


def test_an_output_with_nothing_to_pool_is_refused():
    with pytest.raises(InputError, match="head="):
        embed(nn.Flatten(0), noise(2, 3))
