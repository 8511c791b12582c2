"""From users' files to records. No reader quotes a value of a file in any message."""
