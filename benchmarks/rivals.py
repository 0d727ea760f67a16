"""What a user could train instead: a logistic head, full fine-tuning, LoRA, and the paper's joint training.

Every setting is chosen on `valid`, and only the chosen model sees `test`. Where `valid` has devices that `train`
lacks, only those are scored, since that is what the rivals are compared on.
"""

import copy
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from clips import SAMPLE_RATE, Clips, Corpus
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import AdamW
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from user_model import UserModel, logistic_head, outputs_for

import congater_audio as congater

HEAD_PENALTIES = (0.01, 0.1, 1.0, 10.0, 100.0)  # scikit-learn's C: the lower, the stronger

WARM_UP_STEPS = 20

# A moving average of the weights stands in for a falling rate, so that any checkpoint is a finished model.
AVERAGE_DECAY = 0.95

# Sixteen clips of one second, or eight stretches of two, so that a step costs the same on every corpus.
SECONDS_A_BATCH = 16
LONGEST_CROP_SECONDS = 2

Settings = dict[str, float]


@dataclass
class Candidate:
    """A trained model, its settings, and how it did on `valid`."""

    model: UserModel
    settings: Settings
    seconds: float
    accuracy: float = 0.0
    loss: float = 0.0

    def validate(self, valid: Clips) -> "Candidate":
        """Score the model on `valid`, and return the candidate."""
        with fast_arithmetic():
            logits = outputs_for(self.model, valid)
        return self.score(logits, valid.labels)

    def score(self, logits: Tensor, labels: Tensor) -> "Candidate":
        """Record the accuracy and the loss of `logits`, and return the candidate."""
        self.accuracy = (logits.argmax(1) == labels).double().mean().item()
        self.loss = F.cross_entropy(logits, labels).item()
        return self


def best_of(candidates: list[Candidate]) -> Candidate:
    """The most accurate on `valid`. Among equals, the one with the least loss."""
    return max(candidates, key=lambda candidate: (candidate.accuracy, -candidate.loss))


def fast_arithmetic() -> torch.autocast:
    """bfloat16 makes a step over twice as fast on a processor that has it."""
    return torch.autocast("cpu", torch.bfloat16)


class FineTuning:
    """Trains all weights, starting from the logistic head. Half of each batch is recoloured.

    Every rate is scored at the early checkpoints, and the best one goes on to the late ones.
    """

    rates = (3e-5, 1e-4, 3e-4)
    early_checkpoints: tuple[int, ...] = (40, 80, 120)
    late_checkpoints: tuple[int, ...] = (240, 360, 480)

    def __init__(self, start: Candidate, corpus: Corpus, rate: float) -> None:
        torch.manual_seed(0)
        self.model = copy.deepcopy(start.model)
        self.corpus = corpus
        self.rate = rate
        self.seconds = start.seconds
        self.steps = 0
        self.recolour = congater.Recolouring(SAMPLE_RATE)
        self.optimizers = self.prepare()
        self.schedules = [
            torch.optim.lr_scheduler.LinearLR(optimizer, 1 / WARM_UP_STEPS, total_iters=WARM_UP_STEPS)
            for optimizer in self.optimizers
        ]
        self.average = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(AVERAGE_DECAY))

    def prepare(self) -> list[AdamW]:
        """Add to the model whatever the method needs, and return the optimisers."""
        learning = [weight for weight in self.model.parameters() if weight.requires_grad]
        return [AdamW(learning, self.rate, fused=True)]

    def step(self, waveforms: Tensor, rows: Tensor) -> None:
        """Learn from one batch. `rows` are its clips' positions in `train`."""
        half = len(waveforms) // 2
        waveforms[:half] = self.recolour(waveforms[:half])
        descend(self.task_loss(waveforms, rows), self.optimizers[0])

    def task_loss(self, waveforms: Tensor, rows: Tensor) -> Tensor:
        """The cross-entropy of the batch's labels."""
        with fast_arithmetic():
            return F.cross_entropy(self.model(waveforms), self.corpus.train.labels[rows])

    def train_until(self, steps: int) -> list[Candidate]:
        """Go on training until `steps`, and return the models that a user could stop with there."""
        began = time.process_time()
        self.model.train()
        # On clips this short, the plain formula of attention has a much faster backward pass.
        with sdpa_kernel(SDPBackend.MATH):
            for _ in range(self.steps, steps):
                self.step(*random_batch(self.corpus.train))
                self.average.update_parameters(self.model)
                for schedule in self.schedules:
                    schedule.step()
        self.seconds += time.process_time() - began
        self.steps = steps
        return self.candidates()

    def candidates(self) -> list[Candidate]:
        """The averaged model as it is now."""
        model: Any = copy.deepcopy(self.average.module)
        return [Candidate(model, {"rate": self.rate, "steps": self.steps}, self.seconds)]


class LoRA(FineTuning):
    """Trains the head, and peft's adapters of rank 16 on every linear layer of the encoder."""

    rates = (3e-4, 1e-3, 3e-3)

    def prepare(self) -> list[AdamW]:
        config = LoraConfig(r=16, lora_alpha=16, target_modules="all-linear")
        inject_adapter_in_model(config, self.model.encoder)
        return super().prepare()


class JointTraining(FineTuning):
    """The paper's training: a task step at ω = 0, and then an adversarial step for the gates at ω = 1.

    As in the paper, there is a gate behind every block, the gates learn at ten times the backbone's rate, and ω is
    chosen on `valid`. The clips are not recoloured, since the adversaries must be told each clip's true device.
    The steps are written out because `fit(mode="joint")` has no checkpoints to score.
    """

    rates = (1e-5, 3e-5, 1e-4)
    omegas = (0.0, 0.5, 1.0)

    # A batch takes two passes here, so half as many cost what the other trainings do.
    early_checkpoints = (30, 60)
    late_checkpoints = (120, 180, 240)

    def prepare(self) -> list[AdamW]:
        task_optimizers = super().prepare()
        congater.wrap_transformer(self.model, [self.corpus.domain], head="head")
        values = len(self.corpus.train.domain_codes.unique())
        self.adversaries = congater.GRLHead(self.model.head.in_features, values)
        learning = [
            *congater.gate_parameters(self.model),
            *self.model.head.parameters(),
            *self.adversaries.parameters(),
        ]
        return [*task_optimizers, AdamW(learning, 10 * self.rate, fused=True)]

    def step(self, waveforms: Tensor, rows: Tensor) -> None:
        task_optimizer, gate_optimizer = self.optimizers
        descend(self.task_loss(waveforms, rows), task_optimizer)

        train = self.corpus.train
        with fast_arithmetic(), congater.use_omega(self.model, {self.corpus.domain: 1.0}):
            logits, embeddings = congater.embed(self.model, waveforms)
            task_loss = F.cross_entropy(logits, train.labels[rows])
            adversarial_loss = self.adversaries.loss(embeddings, train.domain_codes[rows])
        descend(task_loss + adversarial_loss, gate_optimizer)

    def candidates(self) -> list[Candidate]:
        at_each_omega = []
        for omega in self.omegas:
            (candidate,) = super().candidates()
            congater.set_omega(candidate.model, {self.corpus.domain: omega})
            candidate.settings["omega"] = omega
            at_each_omega.append(candidate)
        return at_each_omega


TRAININGS = {"fine-tuning": FineTuning, "lora": LoRA, "joint": JointTraining}


def descend(loss: Tensor, optimizer: AdamW) -> None:
    """Take one step. Only the optimiser's own weights get gradients."""
    weights = optimizer.param_groups[0]["params"]
    loss.backward(inputs=weights)
    torch.nn.utils.clip_grad_norm_(weights, 1.0)
    optimizer.step()
    optimizer.zero_grad()


def random_batch(clips: Clips) -> tuple[Tensor, Tensor]:
    """Random stretches of random clips, all of one length, and those clips' positions."""
    longest = max(len(waveform) for waveform in clips.waveforms)
    length = min(longest, LONGEST_CROP_SECONDS * SAMPLE_RATE)
    rows = torch.randperm(len(clips.waveforms))[: SECONDS_A_BATCH * SAMPLE_RATE // length]
    length = min(length, *(len(clips.waveforms[row]) for row in rows))
    crops = []
    for row in rows:
        waveform = clips.waveforms[row]
        start = torch.randint(len(waveform) - length + 1, ())
        crops.append(waveform[start : start + length])
    return torch.stack(crops), rows


def head_candidates(backbone: str, corpus: Corpus, penalties: tuple[float, ...]) -> list[Candidate]:
    """A logistic head on the top block's mean for each penalty. Each is charged with the one pass over `train`."""
    model = UserModel(backbone)
    began = time.process_time()
    embeddings = outputs_for(model, corpus.train)
    pass_seconds = time.process_time() - began
    candidates = []
    for penalty in penalties:
        began = time.process_time()
        head = logistic_head(embeddings, corpus.train.labels, penalty)
        seconds = pass_seconds + time.process_time() - began
        candidates.append(Candidate(model.with_head(head), {"C": penalty}, seconds))
    return candidates


def search_head(backbone: str, corpus: Corpus) -> list[Candidate]:
    """The logistic head at each penalty, scored on `valid`."""
    embeddings = outputs_for(UserModel(backbone), corpus.valid)
    candidates = head_candidates(backbone, corpus, HEAD_PENALTIES)
    with torch.no_grad():
        return [candidate.score(candidate.model.head(embeddings), corpus.valid.labels) for candidate in candidates]


def search_training(method: str, backbone: str, corpus: Corpus) -> list[Candidate]:
    """A training's models at each rate and length that is tried, scored on `valid`."""
    (start,) = head_candidates(backbone, corpus, (1.0,))
    kind = TRAININGS[method]
    trainings = {rate: kind(start, corpus, rate) for rate in kind.rates}
    candidates = []

    def train_through(rate: float, checkpoints: tuple[int, ...]) -> None:
        for steps in checkpoints:
            for candidate in trainings[rate].train_until(steps):
                candidates.append(candidate.validate(corpus.valid))
                print(f"{method} {candidate.settings}: {candidate.accuracy:.1%} on valid", flush=True)

    for rate in kind.rates:
        train_through(rate, kind.early_checkpoints)
    train_through(best_of(candidates).settings["rate"], kind.late_checkpoints)
    return candidates


def with_settings(method: str, backbone: str, corpus: Corpus, settings: Settings) -> Candidate:
    """Train once with settings that were chosen elsewhere."""
    (start,) = head_candidates(backbone, corpus, (settings.get("C", 1.0),))
    if method == "head":
        return start
    training = TRAININGS[method](start, corpus, settings["rate"])
    return training.train_until(int(settings["steps"]))[0]


def run_rival(
    method: str, backbone: str, corpus: Corpus, settings: Settings | None = None
) -> tuple[UserModel, dict[str, Any]]:
    """Train a rival, and return its model and a record with its prediction for each clip of `test`.

    `method` is "head" or a key of `TRAININGS`. A corpus without `valid` needs `settings`. Times are processor seconds.
    """
    began = time.process_time()
    if settings is not None:
        candidates = [with_settings(method, backbone, corpus, settings)]
    elif method == "head":
        candidates = search_head(backbone, corpus)
    else:
        candidates = search_training(method, backbone, corpus)
    search_seconds = time.process_time() - began

    chosen = best_of(candidates)
    codes = outputs_for(chosen.model, corpus.test).argmax(1)
    guesses = [corpus.labels[code] for code in codes]
    record = {
        "settings": chosen.settings,
        "seconds": chosen.seconds,
        "search_seconds": search_seconds,
        "predictions": dict(zip(corpus.test.table["path"], guesses, strict=True)),
    }
    if settings is None:
        record["search"] = [candidate.settings | {"valid": candidate.accuracy} for candidate in candidates]
    return chosen.model, record
