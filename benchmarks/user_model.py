"""A classifier as a user would build it without this library's heads: an encoder, its mean, and a linear layer."""

import copy
from collections import OrderedDict, defaultdict

import torch
from clips import BATCH_SIZE, Clips
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

import congater_audio as congater


class UserModel(nn.Module):
    """Maps waveforms to logits, or to the top block's mean until it is given a head.

    The encoder runs at the clip's own length, and not at Whisper's 30 seconds.
    """

    def __init__(self, backbone: str) -> None:
        super().__init__()
        loaded = congater.load_backbone(backbone, None)
        self.frontend = loaded.frontend
        self.encoder = loaded.model
        self.head: nn.Module = nn.Identity()

    def forward(self, waveforms: Tensor) -> Tensor:
        return self.head(self.encoder(self.frontend(waveforms)))

    def with_head(self, head: nn.Linear) -> "UserModel":
        """A model with this head, which shares the encoder."""
        model = copy.deepcopy(self, {id(self.encoder): self.encoder})
        model.head = head
        return model

    def as_classifier(self, labels: list[str]) -> congater.AudioClassifier:
        """The same modules, in the form that reads files."""
        backbone = nn.Sequential(OrderedDict(encoder=self.encoder, head=self.head))
        return congater.AudioClassifier(self.frontend, backbone, labels).eval()


@torch.no_grad()
def outputs_for(model: nn.Module, clips: Clips) -> Tensor:
    """The model's output for each clip. Only clips of one length share a batch, so that none is padded."""
    model.eval()
    rows_by_length = defaultdict(list)
    for row, waveform in enumerate(clips.waveforms):
        rows_by_length[len(waveform)].append(row)

    outputs: dict[int, Tensor] = {}
    for rows in rows_by_length.values():
        for start in range(0, len(rows), BATCH_SIZE):
            batch_rows = rows[start : start + BATCH_SIZE]
            batch = torch.stack([clips.waveforms[row] for row in batch_rows])
            outputs.update(zip(batch_rows, model(batch).float(), strict=True))
    return torch.stack([outputs[row] for row in sorted(outputs)])


def logistic_head(embeddings: Tensor, labels: Tensor, penalty: float = 1.0) -> nn.Linear:
    """scikit-learn's logistic regression on standardised embeddings, as one linear layer. `penalty` is its C."""
    scaler = StandardScaler()
    standardised = scaler.fit_transform(embeddings.double().numpy())
    regression = LogisticRegression(C=penalty, max_iter=2000).fit(standardised, labels.numpy())
    weight = regression.coef_ / scaler.scale_
    bias = regression.intercept_ - weight @ scaler.mean_
    head = nn.Linear(weight.shape[1], len(weight))
    head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return head
