"""A simulated consortium. This is the only part of the server that imports sites."""
