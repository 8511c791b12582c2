"""All that sees records on their way to a release or a share. `job` needs no PyTorch."""
