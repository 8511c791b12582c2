"""The secure sum: cohorts, shares and rosters. docs/explanation/secure-sum.md has the protocol and proof."""
