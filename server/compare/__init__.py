"""This product beside DP-FedAvg, a discriminant, and training without privacy. See docs/how-to/compare.md."""
