"""Export vision models from PyTorch or ONNX, quantise them, and run them. Only exporting needs more than NumPy."""

from typing import TYPE_CHECKING, Any

from cinfer._library import Error, version
from cinfer._net import Net, load
from cinfer._results import Finding, Result

if TYPE_CHECKING:
    from cinfer.exporter import ExportError, export
    from cinfer.quantizer import quantize

__all__ = ["Error", "ExportError", "Finding", "Net", "Result", "export", "load", "quantize"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return version()
    if name in ("export", "ExportError"):
        from cinfer import exporter

        return getattr(exporter, name)
    if name == "quantize":
        from cinfer.quantizer import quantize

        return quantize
    raise AttributeError(f"module 'cinfer' has no attribute {name!r}")
