"""Gating adapters that dial domain information out of audio transformers."""

import importlib
from typing import TYPE_CHECKING

from .errors import CongaterError, InputError, MissingExtraError, SweepWarning, TrainingError, needs_extra
from .gating.activation import TSigmoid
from .gating.controls import gate_parameters, get_omega, set_omega, use_omega
from .gating.embedding import embed
from .gating.layer import ConGaterLayer
from .gating.reversal import GRLHead
from .gating.storage import load_gates, save_gates
from .gating.wrapping import unwrap, wrap_transformer

__version__ = "0.1.0"

# The upper floors load on first use, so that importing the package costs no more than importing torch.
_LAZY = {
    "AudioClassifier": "classifier",
    "Prediction": "classifier",
    "Backbone": "backbones.backbone",
    "load_backbone": "backbones.loading",
    "PaSST": "backbones.passt",
    "PaSSTMel": "backbones.mel",
    "load_passt": "backbones.passt_weights",
    "export_onnx": "gating.export",
    "FreqMixStyle": "data.augment",
    "ImpulseResponses": "data.augment",
    "RandomEqualizer": "data.augment",
    "SpectrogramEqualizer": "data.augment",
    "check_manifest": "data.checks",
    "Vocabulary": "data.dataset",
    "clip_loader": "data.dataset",
    "Manifest": "data.manifest",
    "read_manifest": "data.manifest",
    "read_tau": "data.tau",
    "read_audio": "data.audio",
    "fit": "training.fitting",
    "fit_task": "training.fitting",
    "make_accelerator": "training.engine",
    "sweep": "analysis.sweeping",
    "SweepResult": "analysis.results",
    "tune_omega": "analysis.tuning",
    "Tuning": "analysis.tuning",
}

__all__ = [
    "AudioClassifier",
    "Backbone",
    "ConGaterLayer",
    "CongaterError",
    "FreqMixStyle",
    "GRLHead",
    "ImpulseResponses",
    "InputError",
    "Manifest",
    "MissingExtraError",
    "PaSST",
    "PaSSTMel",
    "Prediction",
    "RandomEqualizer",
    "SpectrogramEqualizer",
    "SweepResult",
    "SweepWarning",
    "TSigmoid",
    "TrainingError",
    "Tuning",
    "Vocabulary",
    "check_manifest",
    "clip_loader",
    "embed",
    "export_onnx",
    "fit",
    "fit_task",
    "gate_parameters",
    "get_omega",
    "load_backbone",
    "load_gates",
    "load_passt",
    "make_accelerator",
    "read_audio",
    "read_manifest",
    "read_tau",
    "save_gates",
    "set_omega",
    "sweep",
    "tune_omega",
    "unwrap",
    "use_omega",
    "wrap_transformer",
]

if TYPE_CHECKING:
    from .analysis.results import SweepResult
    from .analysis.sweeping import sweep
    from .analysis.tuning import Tuning, tune_omega
    from .backbones.backbone import Backbone
    from .backbones.loading import load_backbone
    from .backbones.mel import PaSSTMel
    from .backbones.passt import PaSST
    from .backbones.passt_weights import load_passt
    from .classifier import AudioClassifier, Prediction
    from .data.audio import read_audio
    from .data.augment import FreqMixStyle, ImpulseResponses, RandomEqualizer, SpectrogramEqualizer
    from .data.checks import check_manifest
    from .data.dataset import Vocabulary, clip_loader
    from .data.manifest import Manifest, read_manifest
    from .data.tau import read_tau
    from .gating.export import export_onnx
    from .training.engine import make_accelerator
    from .training.fitting import fit, fit_task
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with needs_extra("export" if name == "export_onnx" else "train"):
            return getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)
