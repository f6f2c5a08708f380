"""Tiles and training batches as indexable datasets."""
