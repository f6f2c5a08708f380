"""Augmentation: parameter sampling, and rendering on the host or the device."""
