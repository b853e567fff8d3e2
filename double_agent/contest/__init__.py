"""The commands around the contest entry."""
