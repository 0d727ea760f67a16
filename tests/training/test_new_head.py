"""The head that `train` solves for a pretrained encoder."""

import pandas as pd
import pytest
import torch
import transformers

import congater_audio as ca
from tests.backbones.tiny_models import tiny_config, tiny_extractor
from tests.cli.program import write_clips


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Nine clips train, which is fewer than the embedding is wide. Their folds are of clips."""
    folder = tmp_path_factory.mktemp("new-head")
    table = write_clips(folder)
    table["path"] = [str(folder / path) for path in table["path"]]
    torch.manual_seed(0)
    transformers.Wav2Vec2Model(tiny_config("wav2vec2")).save_pretrained(folder / "encoder")
    tiny_extractor("wav2vec2").save_pretrained(folder / "encoder")
    few = pd.DataFrame(table[["path", "label", "device"]][:9]).assign(split="train")
    settings = ca.TrainSettings(domains=["device"], backbone=str(folder / "encoder"))
    classifier = ca.Training(few, settings).run(progress=False).cpu()
    classifier.set_omega(device=0)
    return classifier, table


def test_the_head_has_learnt_its_clips(trained):
    classifier, table = trained
    assert [answer.label for answer in classifier.predict(list(table["path"][:9]))] == list(table["label"][:9])


def test_no_column_of_the_embedding_is_flat_on_the_training_clips_alone(trained):
    classifier, table = trained
    embeddings = classifier.embed(list(table["path"]))
    assert embeddings.shape[1] > 9
    assert (embeddings[9:].std(0) < 20 * embeddings[:9].std(0)).all()
