"""Places the nodes of a traced detector on a grid, with one row per stride."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from nadirlab.runs.model_graph import GraphNode

# These modules are drawn on an edge of the node that reads them. The values are its fields.
EDGE_FIELDS = {"neck.down": "downsampler", "neck.upsample": "upsampler", "neck.fusion": "fusion"}
# These only reduce the channels. Each prefix has a narrow column after (+) or before (-) its consumer's column.
PROJECTION_OFFSETS = {"neck.lateral": 0.25, "neck.side": -0.25}


@dataclass(frozen=True)
class GridPosition:
    column: float  # only its order is significant
    top_row: int
    bottom_row: int  # inclusive


def get_component(node: GraphNode) -> Literal["backbone", "neck", "head"]:
    if node.name.startswith(("neck", "cross_level")) or ".fpn" in node.name or ".extra" in node.name:
        return "neck"
    return "backbone" if "backbone" in node.name or node.name in ("spp", "context", "attention") else "head"


def get_strides(nodes: Sequence[GraphNode]) -> list[int]:
    return sorted({stride for node in nodes for stride, _ in node.outputs})


def _get_role(node: GraphNode) -> str:
    return ".".join(node.name.split(".")[:2])


def get_projection_offset(node: GraphNode) -> float:
    """0 for a node that is not a projection."""
    return PROJECTION_OFFSETS.get(_get_role(node), 0)


def merge_edge_modules(nodes: Sequence[GraphNode]) -> list[GraphNode]:
    """The neck's resamplers and separate fusions become fields of the nodes that read them."""
    edge_modules: dict[str, GraphNode] = {}
    merged_nodes = []
    for node in nodes:
        for name in edge_modules.keys() & node.inputs:
            source = edge_modules[name]
            values: dict[str, Any] = {key: getattr(source, key) or getattr(node, key) for key in EDGE_FIELDS.values()}
            node = replace(node, inputs=sorted({*node.inputs, *source.inputs} - {name}), **values)
        if key := EDGE_FIELDS.get(_get_role(node)):
            values = {key: None if node.kinds[0] == "nearest" else node.kinds[0]}
            edge_modules[node.name] = replace(node, **values)
        else:
            merged_nodes.append(node)
    return merged_nodes


def compute_positions(nodes: Sequence[GraphNode]) -> dict[str, GridPosition]:
    """By node name. A new column starts with each stage, and wherever a node's rows are occupied."""
    strides = get_strides(nodes)
    positions: dict[str, GridPosition] = {}
    column = 0
    occupied_rows: set[int] = set()
    current_stage = "backbone"
    for node in nodes:
        input_rows = []
        for name in node.inputs:
            input_rows += [positions[name].top_row, positions[name].bottom_row]
        output_rows = [] if get_component(node) == "head" else [strides.index(stride) for stride, _ in node.outputs]
        anchor_rows = output_rows or input_rows or [0]
        rows = set(range(min(anchor_rows), max(anchor_rows) + 1))
        if not get_projection_offset(node):
            # Each pathway of a neck is a stage, such as neck.top_down for neck.top_down.p3.
            stage = node.name.rpartition(".")[0] if node.name.startswith("neck.") else get_component(node)
            if rows & occupied_rows or stage != current_stage:
                column += 1
                occupied_rows = set()
                current_stage = stage
            occupied_rows |= rows
        positions[node.name] = GridPosition(column, min(rows), max(rows))

    for node in filter(get_projection_offset, nodes):
        consumer = next((other for other in nodes if node.name in other.inputs), node)
        column_index = positions[consumer.name].column + get_projection_offset(node)
        positions[node.name] = replace(positions[node.name], column=column_index)
    return positions
