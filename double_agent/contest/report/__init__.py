"""A submission on one HTML page."""
