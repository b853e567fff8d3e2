"""A user's photos and models, for every command and function."""
