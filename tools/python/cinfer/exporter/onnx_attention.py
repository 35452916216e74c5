"""ONNX's Attention operator. Its ways of hiding keys all become one additive mask."""

import numpy as np

from . import ops
from .graph import Array, Graph
from .ops import binary
from .sizes import larger
from .views import Value, View, reshape, swap


def _visible(queries: int, keys: int, past: int, lengths: Array | None, left: int, right: int) -> Array:
    """Which keys each query may see. A negative bound is none."""
    last = None if lengths is None else lengths.reshape(-1, 1, 1, 1)
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (past if last is None else last - queries)
    visible = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    return visible if last is None else visible & (np.arange(keys) < last)


def _mask(graph: Graph, given: Value | None, visible: Array) -> Value:
    hidden = np.where(visible, 0, -np.inf).astype(np.float32)
    if given is None:
        return hidden
    short = [0] * (given.ndim - 1) + [larger(visible.shape[-1] - given.shape[-1], 0)]
    if isinstance(given, View):
        padded = ops.pad(graph, given, [0] * given.ndim, short, "constant", -np.inf)
        return binary(graph, "add", padded, hidden) if hidden.any() else padded
    additive = np.where(given, 0, -np.inf) if given.dtype == bool else given
    return hidden + np.pad(additive, [(0, size) for size in short], constant_values=-np.inf)


def attention(
    graph: Graph,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:
    packed = q.ndim == 3
    if packed:
        counts = zip((q, k, v), (q_num_heads, kv_num_heads, kv_num_heads), strict=True)
        q, k, v = (swap(reshape(graph, x, (*x.shape[:2], heads, -1)), 1, 2) for x, heads in counts)
    past = 0
    if past_key is not None and past_value is not None:
        k, v, past = ops.concat(graph, [past_key, k], 2), ops.concat(graph, [past_value, v], 2), past_key.shape[2]
    bounds = (left_window_size, 0 if is_causal else right_window_size)
    if max(bounds) < 0 and lengths is None and (attn_mask is None or attn_mask.shape[-1] == k.shape[2]):
        visible = np.ones((1, 1), bool)
    else:
        visible = _visible(int(q.shape[2]), int(k.shape[2]), int(past), ops.fixed(lengths, "lengths"), *bounds)
    mask = _mask(graph, attn_mask, visible)

    # The steps one by one, for the last output and for a cap on the scores. They are pruned if nothing reads them.
    keys, values = (ops.repeat_each(graph, x, 1, q.shape[1] // x.shape[1]) for x in (k, v))
    scores = capped = ops.scaled(graph, ops.matmul(graph, q, swap(keys, 2, 3)), scale or q.shape[3] ** -0.5)
    if softcap > 0:
        capped = ops.scaled(graph, ops.activation(graph, ops.scaled(graph, scores, 1 / softcap), "tanh"), softcap)
    safe_mask, seeing = ops.blind_rows(mask)
    shares = ops.softmax(graph, binary(graph, "add", capped, safe_mask), -1, False)
    shares = shares if seeing is None else binary(graph, "mul", shares, seeing)
    stages = [scores, capped, binary(graph, "add", capped, mask), shares]

    result = ops.matmul(graph, shares, values) if softcap > 0 else ops.attention(graph, q, k, v, mask, scale)
    if packed:
        result = reshape(graph, swap(result, 1, 2), (q.shape[0], q.shape[2], -1))
    return [result, k, v, stages[qk_matmul_output_mode]]
