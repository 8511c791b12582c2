"""The public facts of a study: schema, labels, encoder settings and calendar."""
