import gc
import multiprocessing
import tempfile

import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import DataLoader

from congater_audio.data.audio import read_audio
from congater_audio.data.dataset import ClipDataset, Vocabulary, clip_loader, collate_clips
from congater_audio.data.manifest import read_manifest
from congater_audio.errors import InputError
from tests.data.corpus import write_manifest

KEYS = ("waveforms", "lengths", "group", "group:file")
RAMP = np.arange(8000, dtype=np.float32) / 8192
TEXT = """path,label,tags,device,nest,split
short.wav,dog,dog;rain,zoom,n2,train
long.wav,cat,-,phone,n1,train
short.wav,,,,,train
long.wav,dog,rain,apple,n2,test
"""


@pytest.fixture
def path(tmp_path):
    soundfile.write(tmp_path / "long.wav", RAMP, 8000, subtype="FLOAT")
    return write_manifest(tmp_path, TEXT, audio="short.wav")


@pytest.fixture
def manifest(path):
    return read_manifest(path, ["device"], group="nest")


def first_batch(manifest, vocabulary=None, **options):
    vocabulary = vocabulary or Vocabulary.of(manifest)
    return next(iter(clip_loader(manifest, vocabulary, 8000, **{"seconds": 0.25, "batch_size": 4, **options})))


def test_vocabulary_puts_trains_values_first(manifest):
    assert Vocabulary.of(manifest) == Vocabulary(("cat", "dog"), {"device": ("phone", "zoom", "apple")})
    assert Vocabulary.of(manifest, ["dog", "owl", "cat"]).labels == ("dog", "owl", "cat")
    with pytest.raises(InputError, match=r"'cat' \(row 3\).*known ones are 'dog'"):
        Vocabulary.of(manifest, ["dog"])


def test_a_batch_is_cropped_padded_and_coded(manifest, tmp_path):
    batch = first_batch(manifest)
    waveforms = batch.pop("waveforms")
    assert (waveforms.shape, waveforms.dtype) == ((4, 2000), torch.float32)
    assert torch.equal(waveforms[0], torch.cat([read_audio(tmp_path / "short.wav", 8000), torch.zeros(1200)]))
    assert waveforms[1].tolist() == RAMP[3000:5000].tolist()
    assert {values.dtype for values in batch.values()} == {torch.long}
    assert {key: values.tolist() for key, values in batch.items()} == {
        "lengths": [800, 2000, 800, 2000],
        "label": [1, 0, -1, 1],
        "device": [1, 0, -1, 2],
        "group": [0, 0, 0, 0],  # both files are in the nest n2
        "group:file": [1, 0, 1, 0],
    }


def test_selections_agree_on_codes(manifest):
    batch = first_batch(manifest.select("test"), Vocabulary.of(manifest))
    assert (batch["group"].item(), batch["device"].item()) == (0, 2)


def test_no_tag_differs_from_unlabelled(path):
    label = first_batch(read_manifest(path, label="tags", multi_label=True))["label"]
    assert label.dtype == torch.float32
    assert label.tolist() == [[1, 1], [0, 0], [-1, -1], [0, 1]]


def test_absent_columns_have_no_key(path):
    assert set(first_batch(read_manifest(path, ["device"], label=None))) == {*KEYS, "device"}


def test_a_value_outside_the_vocabulary_is_refused(manifest):
    with pytest.raises(InputError, match=r"'apple' \(row 5\)"):
        first_batch(manifest, Vocabulary.of(manifest.select("train")))


@pytest.mark.parametrize("seconds", [0, 601, float("nan")])
def test_clip_length_is_limited(manifest, seconds):
    with pytest.raises(InputError, match="at most 600 seconds"):
        first_batch(manifest, seconds=seconds)


@pytest.mark.parametrize("workers", [0, 1])
def test_random_crops_follow_the_global_seed_even_with_a_cache(manifest, workers):
    options = {"seconds": 0.25, "batch_size": 1, "shuffle": True, "workers": workers, "cache": True}
    loader = clip_loader(manifest.select("test"), Vocabulary.of(manifest), 8000, **options)

    def start(seed):
        torch.manual_seed(seed)
        (batch,) = loader
        offset = round(batch["waveforms"][0, 0].item() * 8192)
        assert batch["waveforms"][0].tolist() == RAMP[offset : offset + 2000].tolist()
        return offset

    assert start(0) == start(0) != start(1)


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_workers_fill_a_cache_that_is_removed_with_the_dataset(manifest, tmp_path, monkeypatch, method):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    vocabulary = Vocabulary.of(manifest)
    cached = ClipDataset(manifest, vocabulary, 16000, seconds=0.25, cache=True)
    monkeypatch.undo()
    expected = collate_clips(list(ClipDataset(manifest, vocabulary, 16000, seconds=0.25)))
    (batch,) = DataLoader(cached, 4, num_workers=1, collate_fn=collate_clips, multiprocessing_context=method)
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)

    (tmp_path / "short.wav").unlink()
    torch.testing.assert_close(collate_clips(list(cached)), expected, rtol=0, atol=0)
    assert len(list((tmp_path / "scratch").glob("*/*"))) == 2
    del cached
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir())
