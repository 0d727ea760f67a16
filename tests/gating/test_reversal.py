"""GRLHead."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from congater_audio import GRLHead, InputError
from tests.gating.zoo import noise

LABELS = torch.tensor([0, 2, 1, 2])


def new_head(**options):
    torch.manual_seed(0)
    return GRLHead(6, 3, **options)


def test_each_head_gives_its_own_logits():
    logits = new_head(heads=2)(noise(4, 6))
    assert logits.shape == (2, 4, 3)
    assert not torch.allclose(logits[0], logits[1])
    assert len(new_head()(noise(4, 6))) == 3


@pytest.mark.parametrize("strength", [0.0, 0.3, 2.0])
def test_the_embedding_gets_the_reversed_gradient_and_the_heads_the_plain_one(strength):
    head, z = new_head(), noise(4, 6).requires_grad_()
    head.strength = strength
    plain = torch.stack([F.cross_entropy(network(z), LABELS) for network in head.heads]).mean()
    of_z, *of_heads = torch.autograd.grad(plain, [z, *head.parameters()])
    loss = head.loss(z, LABELS)
    assert_close(loss, plain)
    assert_close(list(torch.autograd.grad(loss, [z, *head.parameters()])), [-strength * of_z, *of_heads])


def test_unknown_labels_are_skipped():
    head, z = new_head(), noise(4, 6)
    assert_close(head.loss(z, torch.tensor([0, -1, 1, -1])), head.loss(z[::2], LABELS[::2]))


def test_a_batch_of_unknown_labels_costs_nothing():
    z = noise(4, 6).requires_grad_()
    loss = new_head().loss(z, torch.full((4,), -1))
    loss.backward()
    assert loss == 0 and not z.grad.any()


def test_half_precision_embeddings_are_taken():
    head, z = new_head(), noise(4, 6).bfloat16()
    assert_close(head.loss(z, LABELS), head.loss(z.float(), LABELS))


def test_a_single_class_is_refused():
    with pytest.raises(InputError, match="2 classes"):
        GRLHead(6, 1)
