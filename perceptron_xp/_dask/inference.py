"""`predict`, `decision_function` and `score` on Dask collections, chunk by chunk."""

# mypy: allow-untyped-calls
# (Dask annotates only some of its functions.)

import math
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from .. import _inference
from .._engines import EnginePolicy
from .._fitted_model import Predictor
from .._inference import InferenceFunction
from .._utils.array_api import Array, HostArray, call_on_device
from .._utils.validation import RowError
from .blocks import CollectionBlocks, get_array_blocks, make_empty_chunk
from .chunks import RowChunks, join_columns, offset_error_rows


def apply_lazily(
    function: InferenceFunction, predictor: Predictor, X: Any, policy: EnginePolicy
) -> Array:
    """Return the results of `function` as a Dask array. Only X's columns are checked.

    It is built on X's own tasks, so that it can be computed together with X's labels.
    """
    meta = function(predictor, make_empty_chunk(X), policy)
    name = f"{function.__name__}-{uuid4().hex}"
    if isinstance(X, da.Array):
        blocks, input_graph = get_array_blocks(X), X.__dask_graph__()
    else:
        parts = X.to_delayed()
        refs = [[TaskRef(part.key)] for part in parts]
        blocks = CollectionBlocks(refs, [math.nan] * len(parts))
        input_graph = parts[0].dask  # which all parts share
        if da.array_expr_enabled():  # which can't compute chunks of unknown size
            blocks.sizes = X.map_partitions(len).compute().tolist()
    model = DataNode(f"model-{name}", predictor)
    tasks: dict[Any, Any] = {}
    starts = np.cumsum([0, *blocks.sizes]).tolist()
    for i, column_refs in enumerate(blocks.refs):
        key = (name, i, 0)[: meta.ndim + 1]
        arguments = function, model.ref(), policy, i, starts[i], *column_refs
        tasks[key] = Task(key, _apply_to_chunk, *arguments)
    chunks = (tuple(blocks.sizes), *((size,) for size in meta.shape[1:]))
    graph = {**input_graph, model.key: model, **tasks}
    if not da.array_expr_enabled():
        return da.Array(graph, name, chunks, meta=meta)
    # With query planning, only `persist`'s hook builds an array from a task graph.
    from_graph, _ = da.zeros(1).__dask_postpersist__()
    return from_graph(graph, meta, chunks, list(tasks), name)


def count_correct(
    predictor: Predictor, X: Any, y: Any, sample_weight: Any, policy: EnginePolicy
) -> tuple[float, float]:
    """As `_inference.count_correct`, on the workers."""
    predictor.encode_features(make_empty_chunk(X))  # which checks the columns
    chunks = RowChunks(X, y, sample_weight)
    graph, model = chunks.graph, chunks.graph.add_constant(predictor)
    inputs = zip(
        chunks.starts, chunks.X, chunks.get_label_and_weight_refs(), strict=True
    )
    refs = [
        graph.add_task(_count_correct_in_chunk, model, policy, start, rows, *targets)
        for start, rows, targets in inputs
    ]
    counts = graph.compute([chunks.alignment.fuse_if_needed(graph, r) for r in refs])
    correct_weight = math.fsum(correct for correct, _ in counts)
    return correct_weight, math.fsum(total for _, total in counts)


def _apply_to_chunk(
    function: InferenceFunction,
    predictor: Predictor,
    policy: EnginePolicy,
    chunk_index: int,
    start: float,
    *column_blocks: Any,
) -> Array:
    chunk = call_on_device(column_blocks[0], join_columns, *column_blocks)
    if not math.isnan(start):
        with offset_error_rows(int(start)):
            return call_on_device(chunk, function, predictor, chunk, policy)
    try:
        return call_on_device(chunk, function, predictor, chunk, policy)
    except RowError as error:
        raise ValueError(
            f"In chunk {chunk_index}, {error} The row counts from the start of the "
            "chunk, because the sizes of X's chunks are unknown."
        ) from None


def _count_correct_in_chunk(
    predictor: Predictor,
    policy: EnginePolicy,
    start: int,
    chunk: Any,
    y: HostArray,
    sample_weight: HostArray | None,
) -> tuple[float, float]:
    arguments = predictor, chunk, y, sample_weight, policy
    with offset_error_rows(start):
        return call_on_device(chunk, _inference.count_correct, *arguments)
