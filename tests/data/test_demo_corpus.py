import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from congater_audio.data.audio import read_audio
from congater_audio.data.checks import check_manifest
from congater_audio.data.manifest import read_manifest
from congater_audio.data.synthetic import SEEN_DEVICES, UNSEEN_DEVICES, write_demo_corpus


def band_statistics(path):
    power = torch.stft(read_audio(path, 32000), 512, window=torch.hann_window(512), return_complex=True).abs() ** 2
    bands = power[:256].reshape(32, 8, -1).mean(1).log()
    return torch.cat([bands.median(1).values, bands.std(1), bands.diff().abs().mean(1)]).numpy()


def test_the_corpus_is_sound_and_both_label_and_device_can_be_learnt(tmp_path):
    manifest = read_manifest(write_demo_corpus(tmp_path, clips=440), ["device"], group="source")
    table = manifest.table
    assert set(check_manifest(manifest)) == {0.5}
    assert table["split"].value_counts().to_dict() == {"train": 240, "valid": 90, "test": 120}
    for split, rows in table.groupby("split"):
        assert set(rows["device"]) == {*SEEN_DEVICES, *UNSEEN_DEVICES.get(split, ())}
        assert len(np.unique(pd.crosstab(rows["label"], rows["device"]))) == 1

    features = np.stack([band_statistics(path) for path in table["path"]])
    train, test = table["split"] == "train", (table["split"] == "test") & table["device"].isin(SEEN_DEVICES)
    for column in ("label", "device"):
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
        model.fit(features[train], table[column][train])
        assert model.score(features[test], table[column][test]) > 0.95


def test_the_seed_decides_the_sounds(tmp_path):
    def sounds(folder, seed):
        write_demo_corpus(tmp_path / folder, seed=seed, clips=1)
        return [path.read_bytes() for path in sorted((tmp_path / folder / "audio").iterdir())]

    assert sounds("a", 0) == sounds("b", 0) != sounds("c", 1)
