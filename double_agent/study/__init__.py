"""What `tokens` and `robustness` share: each measures several models on labelled photos."""
