"""What an export can raise."""

from collections import defaultdict


class ExportError(Exception):
    """The model can't be exported; the message says why."""


class ShapeError(ExportError):
    """The model doesn't accept inputs of this shape."""


class Unsupported(ExportError):
    """One operation has no equivalent in cinfer's layers. The message names the variant, or is empty."""


class MissingOperations:
    """Collects a model's unsupported operations, so that one message lists them all."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, operation: str, error: Unsupported, module: str) -> None:
        self._places[f"{operation} ({error})" if str(error) else operation][module or "the top module"] = None

    def report(self) -> None:
        if self._places:
            lines = [f"  {operation} in {', '.join(places)}" for operation, places in self._places.items()]
            raise ExportError("\n".join(["the model uses operations that cinfer lacks:", *lines]))
