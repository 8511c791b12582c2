"""The variational classifier and its training. Replay is post-processing, so it costs no privacy."""
