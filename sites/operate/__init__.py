"""What a site's operator does: set it up, inspect it, erase and back up."""
