"""One reader for each format of table. Each yields chunks of rows."""
