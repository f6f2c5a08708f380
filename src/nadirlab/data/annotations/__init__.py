"""Dataset discovery, split resolution and annotation readers."""
