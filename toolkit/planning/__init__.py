"""`toolkit plan`: what a recipe needs in memory, found without its weights, its data or a GPU."""
