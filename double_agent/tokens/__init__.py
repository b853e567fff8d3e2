"""Token attacks: how few patches break a model (Joshi, Jagatap and Hegde, 2021)."""
