"""The fit of `dp-gan`: DP-SGD on a GAN's critic."""
