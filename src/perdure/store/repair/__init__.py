"""Finding damage in a store, and saving all that can be saved."""
