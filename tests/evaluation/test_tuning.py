"""Choosing ω from a few labelled clips."""

import json

import pytest
import torch
import torch.nn.functional as F

from congater_audio import InputError, tune_omega
from tests.evaluation.toys import dictated, loader, sure_of, toy, with_adapted_dials

pytestmark = pytest.mark.filterwarnings("ignore:.*never trained")


def margins(before, after):
    """Clips of class 0, with that class's lead at ω = 0 and at ω = 1. They have no domain entries."""
    logits, turned = (F.pad(lead[:, None], (0, 1)) for lead in (before, after))
    return {"logits": logits, "logits_turned": turned, "z": logits, "label": torch.zeros(len(before), dtype=torch.long)}


def tune(columns, model=None, **options):
    return tune_omega(model or toy(), loader(columns, 8), forward=dictated, **options)


SURER = margins(torch.linspace(0.5, 1, 20), torch.linspace(2, 3, 20))


def test_log_loss_decides_where_accuracy_cannot():
    model = toy()
    tuning = tune(SURER, model)
    before, after = (F.cross_entropy(SURER[key], SURER["label"]).item() for key in ("logits", "logits_turned"))
    assert tuning.score_before == tuning.score_after == 1
    assert tuning.gain == pytest.approx(before - after) and 0 < tuning.interval[0] < tuning.gain < tuning.interval[1]
    assert "100.0% to 100.0%, where always answering the commonest class gets 100.0%" in tuning.summary[2]
    assert json.loads(json.dumps(vars(tuning)))["clips"] == 20
    assert tuning.changed and model.get_omega() == tuning.omega == {"device": 1}


def test_the_best_omega_may_lie_in_the_middle():
    lead = torch.tensor([-2.0, 6]).repeat(20)
    assert tune(margins(lead, lead.flip(0))).omega == {"device": 0.5}


def test_apply_and_domains_limit_what_moves():
    model = toy(["device", "place"])
    model.set_omega(place=0.25)
    assert tune(SURER, model, domains=["device"], apply=False).omega == {"device": 1, "place": 0.25}
    assert model.get_omega() == {"device": 0, "place": 0.25}


def test_twenty_adapted_dials_keep_their_omega_unless_they_are_named():
    model = with_adapted_dials(20)
    stored = model.get_omega()
    assert tune(SURER, model, apply=False).omega == stored | {"device": 1}
    assert tune(SURER, model, domains=["phone 3", "device"], omegas=[1]).best["phone 3"] == 0  # it changes no logit


def test_a_head_that_guesses_is_not_tuned_to_be_less_sure():
    label = torch.arange(40) % 2
    guesses = sure_of(torch.arange(40) // 2 % 2)
    tuning = tune({"label": label, "logits": guesses, "logits_turned": 0.1 * guesses, "z": guesses})
    assert tuning.interval[0] > 0 and tuning.best == {"device": 1}
    assert tuning.omega == {"device": 0} and tuning.score_constant == 0.5
    assert "learnt nothing" in tuning.summary[0]


def test_noise_seldom_moves_the_dial():
    model = toy()
    tunings = []
    model.set_omega(device=0.35)
    for seed in range(20):
        luck = 0.1 * torch.randn(20, generator=torch.Generator().manual_seed(seed))
        tunings.append(tune(margins(torch.ones(20), 1 + luck), model, apply=False))
    assert sum(tuning.best != tuning.current for tuning in tunings) > 15
    assert sum(tuning.omega != {"device": 0.35} for tuning in tunings) <= 2


def test_clips_of_one_group_are_no_evidence():
    tuning = tune(SURER | {"group": torch.zeros(20, dtype=torch.long)})
    assert (tuning.best, tuning.omega, tuning.groups) == ({"device": 1}, {"device": 0}, 1)


def test_unlabelled_clips_are_left_out():
    assert tune(SURER | {"label": -(torch.arange(20) % 2)}).clips == 10
    with pytest.raises(InputError, match="None of these clips has a label"):
        tune(SURER | {"label": torch.full((20,), -1)})


def test_tags_and_a_loss_of_ones_own_are_tuned_too():
    assert tune(SURER | {"label": torch.ones(20, 2)}).omega == {"device": 1}
    regression = SURER | {"label": SURER["logits"].lerp(SURER["logits_turned"], 0.7)}
    assert tune(regression, loss=F.mse_loss).omega == {"device": 0.7}
    with pytest.raises(InputError, match="Pass loss="):
        tune(regression, metric=F.l1_loss)


def test_too_large_a_grid_is_refused_before_a_batch_is_read():
    with pytest.raises(InputError, match="fewer values or domains"):
        tune_omega(toy(list("abcd")), [])


def test_clips_of_one_class_are_warned_of():
    with pytest.warns(UserWarning, match="one class") as caught:
        tune(SURER)
    assert [warning.filename for warning in caught if "one class" in str(warning.message)] == [__file__]
