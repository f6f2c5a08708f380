"""The Triton kernel behind `DeviceRenderer`. It computes what `render_on_host` does, in one pass."""
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _compute_tap_weight(distance, IS_CUBIC: tl.constexpr):
    """OpenCV's cubic kernel (a = -0.75), or the linear one."""
    x = tl.abs(distance)
    cubic = tl.where(x <= 1, (1.25 * x - 2.25) * x * x + 1, -0.75 * (((x - 5) * x + 8) * x - 4))
    return cubic if IS_CUBIC else 1 - x


@triton.jit
def _scale_hsv(values, bands, gains):
    """values (pixels, 4) hold red, green, blue and one unused lane."""
    red = tl.sum(tl.where(bands == 0, values, 0.0), 1)
    green = tl.sum(tl.where(bands == 1, values, 0.0), 1)
    blue = tl.sum(tl.where(bands == 2, values, 0.0), 1)
    value = tl.maximum(red, tl.maximum(green, blue))
    chroma = value - tl.minimum(red, tl.minimum(green, blue))
    hue = tl.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = tl.where(value == red, green - blue, hue) / tl.maximum(chroma, 1e-6)
    hue = tl.where(hue < 0, hue + 6, hue) * tl.load(gains)
    saturation = tl.minimum(chroma / tl.maximum(value, 1e-6) * tl.load(gains + 1), 1.0)
    value = tl.minimum(value * tl.load(gains + 2), 255.0)
    sector = hue[:, None] + (5 - 2 * bands)
    sector -= 6 * tl.floor(sector / 6)
    return value[:, None] * (1 - saturation[:, None] * tl.minimum(tl.maximum(tl.minimum(sector, 4 - sector), 0.0), 1.0))


@triton.jit
def _map_to_tile(x, y, row, matrix):
    """Canvas pixel indices → the tile's, for the patch that `row` and `matrix` point to."""
    dx, dy = (x - tl.load(row)).to(tl.float32), (y - tl.load(row + 1)).to(tl.float32)
    source_x = tl.load(matrix) * dx + tl.load(matrix + 1) * dy + tl.load(matrix + 2)
    source_y = tl.load(matrix + 3) * dx + tl.load(matrix + 4) * dy + tl.load(matrix + 5)
    return source_x, source_y


@triton.jit(do_not_specialize=["width", "height", "fill_value"])
def render_canvases(
    output,  # uint8 (N, height, width, BAND_COUNT)
    pixels,  # uint8, all tiles in one buffer
    patch_starts,  # int64 (N + 1,)
    patches,  # int64 (P, 8): left, top, right, bottom, layer, and the tile's byte offset, width and height
    matrices,  # float32 (P, 6)
    styles,  # float32 (N, 4): mixup weight and HSV gains
    width,
    height,
    fill_value,
    BAND_COUNT: tl.constexpr,
    BAND_LANES: tl.constexpr,  # BAND_COUNT, rounded up to a power of two
    IS_CUBIC: tl.constexpr,
    IS_ROTATED: tl.constexpr,  # whether a tile may cover only part of its region
    BLOCK_SIZE: tl.constexpr,
):
    block_count = tl.cdiv(width * height, BLOCK_SIZE)
    canvas = tl.program_id(0) // block_count
    indices = tl.program_id(0) % block_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    x, y, bands = indices % width, indices // width, tl.arange(0, BAND_LANES)[None, :]
    mixup_weight = tl.load(styles + 4 * canvas)
    blended = tl.zeros((BLOCK_SIZE, BAND_LANES), tl.float32)
    for layer in range(1 + (mixup_weight < 1).to(tl.int32)):
        patch = tl.full((BLOCK_SIZE,), -1, tl.int32)
        first, end = tl.load(patch_starts + canvas).to(tl.int32), tl.load(patch_starts + canvas + 1).to(tl.int32)
        for index in range(first, end):
            row = patches + 8 * index
            inside = (x >= tl.load(row)) & (y >= tl.load(row + 1)) & (x < tl.load(row + 2)) & (y < tl.load(row + 3))
            if IS_ROTATED:
                tile_x, tile_y = _map_to_tile(x, y, row, matrices + 6 * index)
                inside &= (tile_x >= -0.5) & (tile_x + 0.5 <= tl.load(row + 6).to(tl.float32))
                inside &= (tile_y >= -0.5) & (tile_y + 0.5 <= tl.load(row + 7).to(tl.float32))
            patch = tl.where(inside & (tl.load(row + 4) == layer), index, patch)
        is_drawn = patch >= 0
        rows = patches + 8 * tl.maximum(patch, 0)
        source_x, source_y = _map_to_tile(x, y, rows, matrices + 6 * tl.maximum(patch, 0))
        tile, tile_width, tile_height = pixels + tl.load(rows + 5), tl.load(rows + 6), tl.load(rows + 7)
        values = tl.zeros((BLOCK_SIZE, BAND_LANES), tl.float32)
        for row_tap in range(-IS_CUBIC, 2 + IS_CUBIC):
            tap_y = tl.floor(source_y) + row_tap
            y_weight = _compute_tap_weight(source_y - tap_y, IS_CUBIC)
            row_offset = tl.minimum(tl.maximum(tap_y.to(tl.int64), 0), tile_height - 1) * tile_width
            for column_tap in range(-IS_CUBIC, 2 + IS_CUBIC):
                tap_x = tl.floor(source_x) + column_tap
                weight = y_weight * _compute_tap_weight(source_x - tap_x, IS_CUBIC)
                source = (
                    tile + (row_offset + tl.minimum(tl.maximum(tap_x.to(tl.int64), 0), tile_width - 1)) * BAND_COUNT
                )
                tap = tl.load(source[:, None] + bands, is_drawn[:, None] & (bands < BAND_COUNT), 0)
                values += tap.to(tl.float32) * weight[:, None]
        values = tl.where(is_drawn[:, None], tl.minimum(tl.maximum(values, 0.0), 255.0), fill_value.to(tl.float32))
        values = tl.floor(values + 0.5)
        if BAND_COUNT == 3:
            values = _scale_hsv(values, bands, styles + 4 * canvas + 1)
        else:
            values = tl.minimum(values * tl.load(styles + 4 * canvas + 3), 255.0)
        blended += values * tl.where(layer == 0, mixup_weight, 1 - mixup_weight)
    destination = output + (canvas.to(tl.int64) * width * height + indices) * BAND_COUNT
    is_stored = (indices < width * height)[:, None] & (bands < BAND_COUNT)
    tl.store(destination[:, None] + bands, (blended + 0.5).to(tl.uint8), is_stored)
