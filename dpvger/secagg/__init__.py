"""The secure sum. docs/explanation/secure-sum.md has the protocol and its proof."""
