"""What epsilon, slower releases and more sites buy, and which labels would drown. See docs/how-to/compare.md."""
