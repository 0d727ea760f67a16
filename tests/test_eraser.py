"""`DomainEraser` as scikit-learn's users hold it, and what its solver does with each kind of column."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline

from congater_audio import DomainEraser, InputError
from congater_audio.solvers.neighbours import nearest, parallel_recordings

_world = np.random.default_rng(0)
WORD = _world.integers(4, size=300)
SPEAKER = np.arange(300) % 6
AGE = _world.normal(size=300)
X = 3 * _world.normal(size=(4, 24))[WORD] + _world.normal(size=(6, 24))[SPEAKER] + _world.normal(size=(300, 24))


def read(x, column):
    return cross_val_score(LogisticRegression(max_iter=500), x, column, cv=2).mean()


@pytest.fixture(scope="module")
def eraser():
    return DomainEraser().fit(X, WORD, domain=SPEAKER)


def test_it_removes_the_domain_keeps_the_label_and_turns_without_a_new_fit(eraser):
    assert read(X, SPEAKER) > 0.9
    assert read(eraser.transform(X), SPEAKER) < 0.3 < 0.97 < read(eraser.transform(X), WORD)
    turned = pickle.loads(pickle.dumps(eraser))
    assert np.array_equal(turned.transform(X), eraser.transform(X))
    untouched = turned.set_params(omega=0).transform(X)
    assert np.array_equal(untouched, X)
    assert not np.shares_memory(untouched, X)


def test_its_note_gives_the_count_and_the_accuracy_on_held_out_values(eraser):
    (note,) = eraser.notes_
    assert f"{eraser.open_channels_['domain']} of 24 directions" in note
    assert "300 clips of 6 values" in note
    assert re.findall(r"([\d.]+)%", note) == ["100.0", "100.0"]


def test_arrays_frames_and_tensors_give_the_same(eraser):
    frame = pd.DataFrame(X, index=np.arange(300)[::-1]).add_prefix("e")
    names = pd.Series(SPEAKER).map("s{}".format)
    table = clone(eraser).set_output(transform="pandas").fit_transform(frame, WORD.astype(float), domain=names)
    assert table.index.equals(frame.index)
    assert np.allclose(table, eraser.transform(X))
    x = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    gated = clone(eraser).fit(x, torch.tensor(WORD), torch.tensor(SPEAKER)).transform(x)
    assert gated.requires_grad
    assert np.allclose(gated.detach(), eraser.transform(X), atol=1e-3)
    assert eraser.transform(x.bfloat16()).dtype == torch.bfloat16


def erased(x=X, y=WORD, domain=SPEAKER, keep=None, **settings):
    return DomainEraser(**settings).fit(x, y, domain, keep).transform(x)


def test_none_and_nan_are_unknown_alike():
    is_unknown = np.arange(300) % 7 == 0
    with_nan = erased(domain=np.where(is_unknown, np.nan, SPEAKER))
    assert np.array_equal(with_nan, erased(domain=np.where(is_unknown, None, SPEAKER)))
    assert np.array_equal(with_nan, erased(domain=pd.Series(SPEAKER, dtype="Int64").mask(is_unknown)))
    assert not np.allclose(with_nan, erased(domain=np.where(is_unknown, 6, SPEAKER)))


def test_minus_one_is_a_value_like_any_other():
    assert np.array_equal(erased(y=WORD - 1, domain=SPEAKER - 1), erased())


def test_whole_numbers_that_could_be_measurements_are_refused_until_their_kind_is_given():
    years = 1700 + np.arange(300) // 2
    with pytest.raises(InputError, match="y has 150 different whole numbers from 1700 to 1849"):
        erased(y=years)
    with pytest.raises(InputError, match="year has 150 different"):
        erased(keep={"year": years})
    assert np.allclose(erased(y=years, kinds={"y": "numbers"}), erased(y=years + 0.5))
    as_classes = erased(y=years, kinds={"y": "classes"})
    for classes in (years - 1700, pd.Categorical(years), years.astype(str)):
        assert np.array_equal(erased(y=classes), as_classes)


def test_a_domain_may_have_any_whole_numbers_for_names():
    speakers = np.arange(300) % 30
    assert np.array_equal(erased(domain=1000 + 37 * speakers), erased(domain=speakers))


def test_sparse_tags_count_as_dense_ones():
    tags = np.eye(4)[WORD]
    assert np.array_equal(erased(y=scipy.sparse.csr_matrix(tags)), erased(y=tags))


def test_columns_in_different_units_are_treated_as_if_standardised():
    standardised = np.column_stack([X / X.std(0), np.ones(300)])
    units = np.logspace(-3, 4, 25)
    assert np.allclose(erased(standardised * units) / units, erased(standardised), atol=0.05)


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)], ids=["first", "last"])
def test_a_rare_value_is_removed_like_the_others(order):
    random = np.random.default_rng(3)
    device = np.concatenate([np.full(40, 3), random.integers(3, size=200_000)])
    x = random.normal(size=(len(device), 8)) + 4 * np.eye(8)[device]
    eraser = DomainEraser().fit(x[order], domain=device[order])
    without_device = eraser.transform(x)
    rare_offset = without_device[:40].mean(0) - without_device[40:].mean(0)
    assert np.linalg.norm(rare_offset) < 0.3


def test_with_fewer_clips_than_dimensions_noise_is_not_taken_for_content():
    random = np.random.default_rng(4)
    word = random.integers(3, size=500)
    speaker = np.arange(500) % 20
    voices = 0.6 * random.normal(size=(20, 6)) @ random.normal(size=(6, 600))
    x = random.normal(size=(500, 600)) + random.normal(size=(3, 600))[word] + voices[speaker]
    is_new = speaker >= 12
    eraser = DomainEraser().fit(x[~is_new], word[~is_new], speaker[~is_new])
    new_clips = eraser.transform(x[is_new])
    assert eraser.open_channels_["domain"] < 10
    assert read(new_clips, speaker[is_new]) < 0.3
    assert read(new_clips, word[is_new]) > 0.98
    gate = eraser.gates_["domain"]
    torch.testing.assert_close(gate.write @ gate.read, torch.eye(600), atol=1e-3, rtol=0)


@pytest.mark.parametrize("routing", [False, True])
def test_a_grid_search_over_a_pipeline_hands_each_fold_its_columns(routing):
    columns = {"domain": pd.DataFrame({"speaker": SPEAKER, "room": np.arange(300) % 4 > 1}), "keep": AGE}
    columns = columns if routing else {f"domaineraser__{name}": column for name, column in columns.items()}
    grid = {"domaineraser__omega": [0, {"speaker": 1}]}
    search = GridSearchCV(
        make_pipeline(DomainEraser(), LogisticRegression()), grid, cv=GroupKFold(2), error_score="raise"
    )
    with sklearn.config_context(enable_metadata_routing=routing):
        search.fit(X, WORD, groups=SPEAKER, **columns)
    assert search.cv_results_["mean_test_score"].min() > 0.95
    assert search.best_estimator_[0].open_channels_.keys() == {"speaker", "room"}


@pytest.mark.parametrize(
    "column", [AGE, np.where(np.arange(300) % 9, AGE, np.nan), AGE > 0], ids=["numbers", "gaps", "codes"]
)
def test_a_kept_column_stays_readable(column):
    x = np.column_stack([X, 0.6 * AGE + 0.2 * np.sin(np.arange(300))])

    def score(x):
        return cross_val_score(Ridge(), x, AGE, cv=2).mean()

    lost, kept = (DomainEraser().fit(x, WORD, SPEAKER, keep) for keep in (None, column))
    assert score(kept.transform(x)) > 0.6 > 0.3 > score(lost.transform(x))


def test_more_directions_stay_open_where_new_values_differ_in_fewer():
    def count(spread):
        random = np.random.default_rng(1)
        speaker = np.arange(600) % 30
        voices = np.pad(random.normal(size=(30, spread)), ((0, 0), (0, 32 - spread)))
        return DomainEraser().fit(random.normal(size=(600, 32)) + voices[speaker], domain=speaker).open_channels_

    assert count(32)["domain"] < 6
    assert count(4)["domain"] == 16


def test_a_conditional_dial_lifts_the_worst_pair_of_a_head_that_took_the_shortcut():
    random = np.random.default_rng(2)
    label = np.arange(2400) % 2
    site = np.where(random.random(2400) < np.repeat([0.05, 0.5], 1200), 1 - label, label)
    x = random.normal(size=(2400, 24)) + np.outer(2.5 * label, np.eye(24)[0]) + np.outer(4 * site, np.eye(24)[1])
    head = LogisticRegression().fit(x[:1200], label[:1200])

    def worst(x):
        return pd.Series(head.predict(x) == label)[1200:].groupby((2 * label + site)[1200:]).mean().min()

    eraser = DomainEraser(conditional=True).fit(x[:1200], label[:1200], site[:1200])
    assert worst(x) < 0.6
    assert worst(eraser.transform(x)) > 0.8


def test_parallel_recordings_are_each_others_only_neighbours():
    """Group 0 is one sound on three devices. Group 1 has a device twice, so it is no such thing."""
    groups = torch.full((200,), -1)
    device = torch.arange(200) % 3
    groups[:3] = 0
    groups[3:7] = 1
    parallel = parallel_recordings(groups, device, None)
    rows, weights = nearest(torch.tensor(X[:200]), [(-4, device)], parallel)
    assert (parallel >= 0).nonzero()[:, 0].tolist() == [0, 1, 2]
    assert sorted(rows[0, weights[0] > 0].tolist()) == [1, 2]
    assert (weights[3:] == 1 / 4).all()
    assert (device[rows] != device[:, None]).all()


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"domain": None}, "Say what to remove"),
        ({}, {"domain": SPEAKER[:9]}, "for 300 clips"),
        ({}, {"domain": AGE}, "into bins"),
        ({}, {"domain": 0 * SPEAKER}, "fewer than two"),
        ({}, {"X": X * np.nan}, "finite"),
        ({}, {"keep": AGE * np.inf}, "finite"),
        ({}, {"y": [["dog"], ["dog", "rain"]] * 150}, "MultiLabelBinarizer"),
        ({}, {"y": pd.Series([["dog"], ["dog", "rain"]] * 150)}, "MultiLabelBinarizer"),
        ({}, {"y": [{"dog"}, {"dog", "rain"}] * 150}, "MultiLabelBinarizer"),
        ({}, {"X": scipy.sparse.csr_matrix(X)}, "dense"),
        ({"kinds": {"year": "numbers"}}, {}, "kinds names 'year'"),
        ({"kinds": {"y": "tags"}}, {"y": WORD}, '"classes" or "numbers"'),
        ({"kinds": {"domain": "numbers"}}, {}, "into bins"),
        ({"omega": 2}, {}, "must lie in"),
        ({"omega": {"room": 1}}, {}, "Unknown domain"),
        ({"open_channels": 1}, {}, "from 2"),
        ({"conditional": True}, {}, "needs y"),
    ],
)
def test_bad_input_is_named(settings, arguments, message):
    with pytest.raises(InputError, match=message):
        DomainEraser(**settings).fit(**{"X": X, "domain": SPEAKER} | arguments)
