"""Gating adapters that dial domain information out of audio transformers."""

import importlib
from typing import TYPE_CHECKING

from .errors import CongaterError, InputError, MissingExtraError, TrainingError, needs_extra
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
    "PaSST": "backbones.passt",
    "PaSSTMel": "backbones.mel",
    "load_passt": "backbones.passt_weights",
    "export_onnx": "gating.export",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with needs_extra("export" if name == "export_onnx" else "train"):
            return getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)
