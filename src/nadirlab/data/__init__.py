"""Readers, imagery, augmentation and batching."""
