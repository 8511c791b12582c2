"""The command `dpvger audit`. Its checks are in `sites.audit`."""
