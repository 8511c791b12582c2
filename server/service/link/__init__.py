"""The adapter to Flower: the way to real sites, and every import of its internals on the server's side."""
