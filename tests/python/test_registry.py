"""An implementation that no layer type lists would compile, and never run."""

import re


def test_every_implementation_is_listed_by_a_layer_type(root):
    source = "\n".join(path.read_text() for path in (root / "layers").rglob("*") if path.is_file())
    defined = set(re.findall(r"const ci_impl (\w+) =", source))
    assert "ci_copy_tiled_cpu" in defined
    assert {name for name in defined if not re.search(rf"&{name}\b", source)} == set()
