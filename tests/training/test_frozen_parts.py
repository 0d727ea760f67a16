import pytest
import torch
from torch import nn

from congater_audio.tasks.choice import TaskOptions, make_task
from congater_audio.training.meter import Meter
from tests.training.small_training import Net, changed, gated_net, shuffled, state_of, train


@pytest.mark.parametrize("kind", ["task", "joint"])
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("frozen", [True, False])
def test_batchnorm_statistics_move_only_in_a_part_that_learns(kind, affine, frozen):
    def build(noisy):
        net = Net(noisy)
        net.balance = nn.BatchNorm1d(5, affine=affine)
        return net

    model = gated_net(kind=build).requires_grad_(not frozen).train()
    model.head.requires_grad_()
    before = state_of(model)
    train(kind, model, shuffled(), epochs=1)
    moved = changed(before, model.state_dict())
    assert "head.weight" in moved and ("balance.running_mean" in moved) != frozen
    assert model.balance.training


def test_the_progress_line_gives_a_loss_its_tensors_on_the_device_and_a_metric_on_the_cpu():
    seen = []

    def loss(logits, targets):
        seen.append((logits.device.type, targets.device.type))
        return torch.tensor(4.0)

    logits, targets = torch.full((4, 2), 0.5), torch.full((4, 2), 2.5)
    for metric in (None, lambda *pair: loss(*pair)):
        task = make_task("label", targets, logits.to("meta"), TaskOptions("label", loss=loss, metric=metric))
        meter = Meter(task, {})
        meter.add_task(logits, targets)
        assert meter.figures() == {task.metric_name: 4}
    assert seen == [("meta", "meta"), ("cpu", "cpu")]
