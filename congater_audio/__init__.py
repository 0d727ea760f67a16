"""Gating adapters that dial domain information out of audio transformers."""

import lazy_loader

from .errors import needs_extra

__version__ = "0.4.0"

# The public names are those of __init__.pyi. Each loads on first use, so importing the package costs nothing.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    """Load a public name. If it needs a package that is missing, name the extra that brings it."""
    extra = "export" if name == "export_onnx" else "train"
    with needs_extra(extra):
        return _load(name)
