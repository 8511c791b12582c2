"""From the pool to a model, its explanation and synthetic records. None of it costs any budget."""
