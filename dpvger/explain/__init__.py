"""What the releases say of each column, with intervals. It is all post-processing, and costs no budget."""
