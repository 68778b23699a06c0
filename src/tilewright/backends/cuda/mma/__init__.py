"""Matrix products: the choice of an engine, and the code for each."""
