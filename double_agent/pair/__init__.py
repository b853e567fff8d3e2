"""The contest's search, for any two models."""
