"""One module per format. Each yields chunks of rows, and quotes no value of a file in any message."""
