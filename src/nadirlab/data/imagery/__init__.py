"""Image and raster decoding, metadata, georeferences and preprocessing."""
