"""What an export can raise."""

from collections import defaultdict


class ExportError(Exception):
    """The model can't be exported; the message says why."""


class ShapeError(ExportError):
    """The model doesn't accept inputs of this shape."""


class SizeNeeded(ExportError):
    """The trace can go on only if these open sizes are fixed."""

    def __init__(self, names: frozenset[str], reason: str) -> None:
        super().__init__(reason)
        self.names = names


class Unsupported(ExportError):
    """One operation has no equivalent in cinfer's layers. The message names the variant, or is empty."""


def first_line(error: BaseException) -> str:
    """Other libraries' messages go on with graphs, stacks and advice."""
    line = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__).strip()
    return line if len(line) <= 400 else line[:400] + "..."


class MissingOperations:
    """Collects a model's unsupported operations, so that one message lists them all."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = defaultdict(dict)

    def keep_place(self, operation: str, error: Unsupported) -> dict[str, None]:
        """For an operation that may yet turn out to be missing, so that the list follows the model's order."""
        return self._places[f"{operation} ({error})" if str(error) else operation]

    def add(self, operation: str, error: Unsupported, module: str, sizes: frozenset[str] = frozenset()) -> None:
        """`sizes` are the open sizes on which its constants depend. With those fixed, it may be no obstacle."""
        module = module or "the top module"
        if sizes:
            raise SizeNeeded(sizes, f"{operation} in {module} takes values that depend on the size")
        self.keep_place(operation, error)[module] = None

    def report(self) -> None:
        lines = [
            f"  {operation} in {', '.join(list(places)[:3])}" + f" and {len(places) - 3} more" * (len(places) > 3)
            for operation, places in self._places.items()
            if places
        ]
        if lines:
            raise ExportError("\n".join(["the model uses operations that cinfer lacks:", *lines]))


class DependsOnValues(ExportError):
    """A tensor's shape depends on the input's values."""

    def __init__(self, operation: str, module: str) -> None:
        super().__init__(
            f"{operation} in {module or 'the top module'} gives a shape that depends on the input's values, "
            "but cinfer's shapes are static.\n"
            "Export the part before it, such as the backbone, or the raw scores and boxes, and filter them yourself.\n"
            "Or use a detector with a fixed number of results, such as YOLO, RT-DETR or DETR."
        )
