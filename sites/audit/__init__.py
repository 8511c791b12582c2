"""The checks of `dpvger audit` that need whole sites, with their ledgers."""
