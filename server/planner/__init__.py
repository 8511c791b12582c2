"""`dpvger plan`: how a scenario fares as one setting varies. docs/how-to/compare.md has the guide."""
