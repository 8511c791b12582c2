"""From a batch of records to a release. `job` needs no PyTorch; `batch` does the work."""
