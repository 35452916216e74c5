"""Export vision models from PyTorch or ONNX, and run them with libcinfer. Running one needs only NumPy."""

from typing import TYPE_CHECKING, Any

from cinfer._library import Error, version
from cinfer._net import Net, load
from cinfer._results import Finding, Result

if TYPE_CHECKING:
    from cinfer.exporter import ExportError, export

__all__ = ["Error", "ExportError", "Finding", "Net", "Result", "export", "load"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return version()
    if name in ("export", "ExportError"):
        from cinfer import exporter

        return getattr(exporter, name)
    raise AttributeError(f"module 'cinfer' has no attribute {name!r}")
