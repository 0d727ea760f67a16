"""A corpus gives the same results whether its clips are files or segments of a few long ones."""

import numpy as np
import pandas as pd
import soundfile
import torch

from congater_audio import AudioClassifier, sweep
from congater_audio.files import read_tensors
from tests.cli.program import RATE, saved, succeed


def test_every_command_reads_segments_as_it_reads_their_files(site, tmp_path, quick):
    table = site.table[site.table["split"] != "valid"].copy()  # so that no training ends with a sweep
    files = site.variant(table, tmp_path)
    for patient, rows in table.copy().groupby("patient"):
        clips = [soundfile.read(site.folder / path, dtype="int16")[0] for path in rows["path"]]
        soundfile.write(tmp_path / f"{patient}.flac", np.concatenate(clips), RATE)
        ends = np.cumsum([0, *map(len, clips)]) / RATE
        table.loc[rows.index, "path"] = f"{patient}.flac"
        table.loc[rows.index, "start"] = ends[:-1]
        table.loc[rows.index, "end"] = ends[1:]

    def results(manifest, out):
        succeed(*site.train(out, "--objective", "linear", "--group", "patient", manifest=manifest))
        tuned = succeed("tune", out, manifest).out
        audited = succeed("audit", manifest, "--run", out, "--domain", "device", "--out", tmp_path).out
        swept = sweep(AudioClassifier.from_pretrained(out), manifest, omegas=[0, 1]).table
        succeed("adapt", out, manifest, "--name", "new")
        return (tuned, audited), swept, read_tensors(out / "gates.safetensors")

    of_files = results(files, tmp_path / "a")
    of_segments = results(saved(table, tmp_path / "t.csv"), tmp_path / "b")
    assert of_files[0] == of_segments[0]
    pd.testing.assert_frame_equal(of_files[1], of_segments[1])
    torch.testing.assert_close(of_files[2], of_segments[2])
