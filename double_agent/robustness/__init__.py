"""How small a change, in L2 at a model's input, makes it wrong."""
