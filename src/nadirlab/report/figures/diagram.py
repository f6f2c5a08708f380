"""The architecture diagram of a detector, from its traced graph. Lengths are in inches, before scaling to the page."""

import json
import re
from collections.abc import Collection, Sequence

from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch, FancyBboxPatch, Patch

from nadirlab.errors import DataError
from nadirlab.report.artifacts import get_graph_artifact
from nadirlab.report.figures.diagram_layout import (
    compute_positions,
    get_component,
    get_projection_offset,
    get_strides,
    merge_edge_modules,
)
from nadirlab.report.figures.style import PAGE_WIDTH, RED, CaptionedFigure, add_legend, wrap_label
from nadirlab.report.run_groups import RunGroup
from nadirlab.report.section import Section
from nadirlab.runs.model_graph import GraphNode
from nadirlab.serialization import from_builtins

COMPONENT_COLORS = {"backbone": "#dbe9f6", "neck": "#fdebcf", "head": "#d9f0e3"}
RESAMPLING_COLOR = "#ece4f3"
BLOCK_NAMES = {
    "Gelan": "GELAN",
    "Elan": "ELAN",
    "DflHead": "DFL head",
    "AnchorHead": "Anchor head",
    "ImplicitHead": "Implicit head",
    "RetinaNetHead": "RetinaNet head",
    "SSDHead": "SSD head",
    "FeaturePyramidNetwork": "FPN",
    "Conv2d": "Conv",
    "BatchNorm2d": "BN",
}
FUSION_SYMBOLS = {"Concat": "C", "AdaptiveConcat": "A"}
FUSION_DESCRIPTIONS = {"Concat": "concatenation", "AdaptiveConcat": "concatenation with learned weights"}
BOX_WIDTH = 0.66
PROJECTION_WIDTH = 0.42
BOX_HEIGHT = 0.32
ROW_PITCH = 0.74
COLUMN_GAP = 0.16
FUSION_RADIUS = 0.08
FUSION_OFFSET = 0.2  # from the circle's center to its block
LEFT_MARGIN = 0.42
LEGEND_HEIGHT = 0.25
FONT_SIZE = 7
LABEL_WIDTH = 10  # characters

type Point = tuple[float, float]


def draw_architecture(section: Section) -> CaptionedFigure | None:
    nodes = merge_edge_modules(_load_graph(section, section.proposed_row))
    if not nodes:
        return None
    baseline_row = section.evaluated_rows[0]
    diagram = Diagram(nodes, merge_edge_modules(_load_graph(section, baseline_row)) or nodes)
    diagram.draw_graph(f"Differs from {section.method_labels[baseline_row]}")
    caption = (
        f"Architecture of {section.describe_in_sentence(section.proposed_row)}, with each block's output channels. "
        "Each row is one feature-map resolution, relative to the input. ↑ and ↓ mark upsampling and downsampling."
    )
    for fusion in dict.fromkeys(node.fusion for node in nodes if node.fusion):
        caption += f" {_get_fusion_symbol(fusion)}: {FUSION_DESCRIPTIONS.get(fusion, fusion)}."
    return CaptionedFigure("model", caption, diagram.figure)


def _load_graph(section: Section, row: RunGroup) -> list[GraphNode]:
    """Empty if the row has no cached graph."""
    path = get_graph_artifact(section, row).path
    if not path.exists():
        return []
    try:
        return from_builtins(json.loads(path.read_bytes()), list[GraphNode])
    except ValueError as error:
        raise DataError(f"{path} is not a valid model graph ({error}); delete it to trace the model again") from error


def _get_fusion_symbol(fusion: str) -> str:
    return FUSION_SYMBOLS.get(fusion, "F")


class Diagram:
    def __init__(self, nodes: Sequence[GraphNode], baseline_nodes: Collection[GraphNode]) -> None:
        self.nodes = {node.name: node for node in nodes}
        self.baseline_nodes = {node.name: node for node in baseline_nodes}
        self.strides = get_strides(nodes)
        self.positions = compute_positions(nodes)
        self.has_modifications = False
        self.spans: dict[str, tuple[float, float]] = {}  # node name → the left and right x of its box
        right = -COLUMN_GAP
        for column in sorted({position.column for position in self.positions.values()}):
            members = [node for node in nodes if self.positions[node.name].column == column]
            left = right + COLUMN_GAP
            if any(node.fusion for node in members):
                left += FUSION_OFFSET + FUSION_RADIUS
            right = left + (PROJECTION_WIDTH if get_projection_offset(members[0]) else BOX_WIDTH)
            self.spans |= dict.fromkeys((node.name for node in members), (left, right))

        self.row_count = 1 + max(position.bottom_row for position in self.positions.values())
        x_limits = (-LEFT_MARGIN, right + 0.05)
        y_limits = ((self.row_count - 1) * ROW_PITCH + BOX_HEIGHT / 2 + 0.08, -BOX_HEIGHT / 2 - 0.36)
        width = x_limits[1] - x_limits[0]
        self.scale = min(PAGE_WIDTH / width, 1)
        self.figure = Figure((self.scale * width, self.scale * (y_limits[0] - y_limits[1]) + LEGEND_HEIGHT))
        self.axes = self.figure.subplots()
        self.axes.set(xlim=x_limits, ylim=y_limits, aspect="equal")
        self.axes.set_axis_off()

    def draw_graph(self, modification_label: str) -> None:
        for node in self.nodes.values():
            self._draw_block(node)
            if node.fusion:
                self._draw_fusion(node, node.fusion)
            if not node.inputs:
                self._draw_input(node)
            for source_name in node.inputs:
                self._draw_edge(self.nodes[source_name], node)
        for row, stride in enumerate(self.strides[: self.row_count]):
            self._draw_text((-LEFT_MARGIN / 2, row * ROW_PITCH), f"P{stride.bit_length() - 1}\n1/{stride}")

        colors = {component.capitalize(): color for component, color in COMPONENT_COLORS.items()}
        if any(node.downsampler or node.fusion for node in self.nodes.values()):
            colors["Resampling"] = RESAMPLING_COLOR
        handles = {label: Patch(facecolor=color, edgecolor="0.4", lw=0.6) for label, color in colors.items()}
        if self.has_modifications:
            handles[modification_label] = Patch(facecolor="white", edgecolor=RED, lw=1.2)
        add_legend(self.figure, list(handles.values()), list(handles), 5 if self.figure.get_figwidth() > 5.5 else 4)

    def _select_outline(self, node: GraphNode, field_name: str) -> tuple[str, float]:
        """The edge color and width, which mark a `field_name` that differs from the baseline's."""
        if getattr(node, field_name) == getattr(self.baseline_nodes.get(node.name), field_name, None):
            return "0.4", 0.6
        self.has_modifications = True
        return RED, 1.2

    def _draw_text(self, center: Point, text: str, size: float = FONT_SIZE) -> None:
        self.axes.text(*center, text, ha="center", va="center", size=size * self.scale, linespacing=1.15)

    def _draw_block(self, node: GraphNode) -> None:
        position = self.positions[node.name]
        left, right = self.spans[node.name]
        top = position.top_row * ROW_PITCH - BOX_HEIGHT / 2
        height = (position.bottom_row - position.top_row) * ROW_PITCH + BOX_HEIGHT
        component = get_component(node)
        edge_color, line_width = self._select_outline(node, "kinds")
        box = FancyBboxPatch((left, top), right - left, height, "round,pad=0,rounding_size=0.04")
        box.set(facecolor=COMPONENT_COLORS[component], edgecolor=edge_color, linewidth=line_width)
        self.axes.add_patch(box)

        name = " + ".join(BLOCK_NAMES.get(kind, kind) for kind in node.kinds)
        if len(name) > LABEL_WIDTH:
            name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name)
        lines = wrap_label(name, LABEL_WIDTH).splitlines()
        if node.outputs and component != "head":
            lines.append("/".join(list(dict.fromkeys(str(channels) for _, channels in node.outputs))[:3]))
        font_size = min(FONT_SIZE, 52 * height / len(lines))
        self._draw_text(((left + right) / 2, top + height / 2), "\n".join(lines), font_size)

    def _draw_fusion(self, node: GraphNode, fusion: str) -> None:
        left, _ = self.spans[node.name]
        x, y = left - FUSION_OFFSET, self.positions[node.name].top_row * ROW_PITCH
        edge_color, line_width = self._select_outline(node, "fusion")
        self.axes.add_patch(Circle((x, y), FUSION_RADIUS, facecolor="white", edgecolor=edge_color, lw=line_width))
        self._draw_text((x, y + 0.005), _get_fusion_symbol(fusion), FONT_SIZE - 0.5)
        self._draw_arrow([(x + FUSION_RADIUS, y), (left, y)])

    def _draw_input(self, node: GraphNode) -> None:
        x = sum(self.spans[node.name]) / 2
        top = self.positions[node.name].top_row * ROW_PITCH - BOX_HEIGHT / 2
        self._draw_text((x, top - 0.26), "Input")
        self._draw_arrow([(x, top - 0.18), (x, top)])

    def _draw_edge(self, source: GraphNode, target: GraphNode) -> None:
        start, end = self.positions[source.name], self.positions[target.name]
        shared_rows = range(max(start.top_row, end.top_row), min(start.bottom_row, end.bottom_row) + 1)
        for row in shared_rows:
            self._draw_horizontal_edge(source, target, row)
        if not shared_rows:
            self._draw_resampling_edge(source, target)

    def _draw_horizontal_edge(self, source: GraphNode, target: GraphNode, row: int) -> None:
        y = row * ROW_PITCH
        start_x = self.spans[source.name][1]
        end_x = self.spans[target.name][0] - (FUSION_OFFSET + FUSION_RADIUS if target.fusion else 0)
        is_obstructed = any(
            start_x < self.spans[name][0] < end_x and position.top_row <= row <= position.bottom_row
            for name, position in self.positions.items()
        )
        if not is_obstructed:
            self._draw_arrow([(start_x, y), (end_x, y)])
            return
        # A skip connection passes above the boxes in between.
        bypass_y = y - BOX_HEIGHT / 2 - 0.07
        points = [(start_x, y - 0.1), (start_x + 0.13, bypass_y), (end_x - 0.13, bypass_y), (end_x + 0.025, y - 0.055)]
        self._draw_arrow(points)

    def _draw_resampling_edge(self, source: GraphNode, target: GraphNode) -> None:
        start, end = self.positions[source.name], self.positions[target.name]
        direction = 1 if end.top_row > start.bottom_row else -1
        start_row, end_row = (start.bottom_row, end.top_row) if direction > 0 else (start.top_row, end.bottom_row)
        start_y, middle_y = start_row * ROW_PITCH, (end_row - direction / 2) * ROW_PITCH
        start_x, end_x = sum(self.spans[source.name]) / 2, sum(self.spans[target.name]) / 2
        end_y = end_row * ROW_PITCH - direction * (FUSION_RADIUS if target.fusion else BOX_HEIGHT / 2)
        if target.fusion:
            end_x = self.spans[target.name][0] - FUSION_OFFSET

        if start.column < end.column:
            label_x = end_x
            points = [(self.spans[source.name][1], start_y), (end_x, start_y), (end_x, end_y)]
        else:
            label_x = (start_x + end_x) / 2
            start_y += direction * BOX_HEIGHT / 2
            points = [(start_x, start_y), (start_x, middle_y), (end_x, middle_y), (end_x, end_y)]
        self._draw_arrow(list(dict.fromkeys(points)))

        factor = max(self.strides[start_row], self.strides[end_row]) // self.strides[min(start_row, end_row)]
        if direction < 0:
            outline = self._select_outline(target, "upsampler")
            self._draw_resampler((label_x, middle_y), f"{target.upsampler or 'Up'} ↑{factor}", outline)
        elif target.downsampler:
            outline = self._select_outline(target, "downsampler")
            self._draw_resampler((label_x, middle_y), f"{target.downsampler.removesuffix('2d')} ↓{factor}", outline)

    def _draw_resampler(self, center: Point, text: str, outline: tuple[str, float]) -> None:
        edge_color, line_width = outline
        box = {"boxstyle": "round,pad=0.25", "facecolor": RESAMPLING_COLOR, "edgecolor": edge_color, "lw": line_width}
        self.axes.text(*center, text, ha="center", va="center", size=(FONT_SIZE - 1.5) * self.scale, bbox=box)

    def _draw_arrow(self, points: Sequence[Point]) -> None:
        x_values, y_values = zip(*points[:-1])
        self.axes.plot(x_values, y_values, color="0.25", lw=0.6, zorder=0.5)
        arrow = FancyArrowPatch(*points[-2:], arrowstyle="-|>", mutation_scale=6 * self.scale, shrinkA=0, shrinkB=0)
        arrow.set(linewidth=0.6, color="0.25", zorder=0.5)
        self.axes.add_patch(arrow)
