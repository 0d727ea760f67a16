import pytest
import torch
from torch import nn

from congater_audio.methods.robust.muon import Muon, orthogonalised


@pytest.mark.parametrize("shape", [(8, 8), (4, 12), (12, 4)])
def test_directions_stay_and_their_sizes_even_out(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    sizes = left.T @ orthogonalised(left * torch.logspace(2, 0, len(right)) @ right) @ right.T
    torch.testing.assert_close(sizes, sizes.diag().diag(), atol=1e-3, rtol=0)
    assert sizes.diag().min() > 0.6 and sizes.diag().max() < 1.25


def test_steps_follow_torchs_muon():
    torch.manual_seed(0)
    ours, theirs = nn.Parameter(torch.zeros(8, 8)), nn.Parameter(torch.zeros(8, 8))
    optimizers = Muon([ours], 0.1), torch.optim.Muon([theirs], 0.1, weight_decay=0, momentum=0.9)
    for gradient in torch.randn(4, 8, 8):
        for weight, optimizer in zip((ours, theirs), optimizers, strict=True):
            weight.grad = gradient.clone()
            optimizer.step()
    assert (ours - theirs).norm() < 0.1 * theirs.norm()  # torch's rounds to bfloat16


def test_a_skipped_step_leaves_no_trace():
    weight = nn.Parameter(torch.zeros(3, 3))
    optimizer = Muon([weight], 0.1)
    weight.grad, optimizer.found_inf = torch.full((3, 3), torch.nan), torch.ones(())
    optimizer.step()
    assert not weight.any() and not optimizer.state[weight]["momentum"].any()
