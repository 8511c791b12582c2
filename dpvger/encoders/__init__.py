"""Fixed maps from a record to a vector. No encoder learns from, or mixes, private records."""
