"""What a trained detector shows of itself."""
