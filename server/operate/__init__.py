"""What the server's operator does: set it up, admit sites and withdraw releases."""
