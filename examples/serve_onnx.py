"""Classify audio files with an exported run. Needs onnxruntime, soundfile and soxr, and no torch.

    congater-audio export run model.onnx
    python examples/serve_onnx.py model.onnx clip.wav --omega device=0.9

It prints one line of JSON for each file.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import soxr


class OnnxClassifier:
    """Scores audio files with an exported run, which it knows from the file's metadata. Threads may share one."""

    def __init__(self, path: Path) -> None:
        self.session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
        metadata = self.session.get_modelmeta().custom_metadata_map
        if metadata.get("input") != "waveforms" or metadata["task"] not in ("single_label", "multi_label"):
            raise ValueError(f"{path} does not map waveforms to labels. Export a run that does.")
        self.multi_label = metadata["task"] == "multi_label"
        self.labels: list[str] = json.loads(metadata["labels"])
        self.stored_omega: dict[str, float] = json.loads(metadata["omega"])
        self.omega_inputs: dict[str, str] = json.loads(metadata["omega_inputs"])
        self.sample_rate = int(metadata["sample_rate"])
        self.min_samples = int(metadata["min_samples"])
        self.window_samples = int(metadata["window_samples"])

    def scores(self, path: Path, omega: Mapping[str, float]) -> dict[str, float]:
        """Give each label's score, which is the mean over the file's windows, weighted by their length."""
        dial = self._dial(omega)
        channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
        waveform = soxr.resample(channels.mean(axis=1), rate, self.sample_rate)
        if not len(waveform):
            raise ValueError(f"{path} is empty.")
        windows = np.split(waveform, range(self.window_samples, len(waveform), self.window_samples))
        scores = [self._window_scores(window, dial) for window in windows]
        mean = np.average(scores, axis=0, weights=[len(window) for window in windows])
        return dict(zip(self.labels, mean.tolist(), strict=True))

    def _dial(self, omega: Mapping[str, float]) -> dict[str, np.ndarray]:
        # The graph takes any number, so the server has to check.
        for domain, value in omega.items():
            if domain not in self.omega_inputs or not 0 <= value <= 1:
                raise ValueError(f"{domain}={value}: give one of {', '.join(self.omega_inputs)} a value in [0, 1].")
        chosen = {**self.stored_omega, **omega}
        return {name: np.array(chosen[domain], np.float32) for domain, name in self.omega_inputs.items()}

    def _window_scores(self, window: np.ndarray, dial: Mapping[str, np.ndarray]) -> np.ndarray:
        padded = np.pad(window, (0, max(self.min_samples - len(window), 0)))
        (batch_logits,) = self.session.run(["logits"], {"waveforms": padded[None], **dial})
        logits = batch_logits[0]
        if self.multi_label:
            return np.exp(logits - np.logaddexp(0, logits))  # a sigmoid that cannot overflow
        return np.exp(logits - np.logaddexp.reduce(logits))  # a softmax


def omega_setting(text: str) -> tuple[str, float]:
    """Read DOMAIN=VALUE."""
    domain, _, value = text.rpartition("=")
    return domain, float(value)


def main() -> None:
    """Print each file's label and scores."""
    parser = argparse.ArgumentParser(description="Classify audio files with an exported run.")
    parser.add_argument("model", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--omega", type=omega_setting, action="append", default=[], metavar="DOMAIN=VALUE")
    arguments = parser.parse_args()
    try:
        classifier = OnnxClassifier(arguments.model)
        for file in arguments.files:
            scores = classifier.scores(file, dict(arguments.omega))
            label = max(scores, key=scores.__getitem__)
            print(json.dumps({"file": str(file), "label": label, "scores": scores}))
    except (ValueError, OSError, soundfile.SoundFileError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
