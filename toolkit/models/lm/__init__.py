"""How a language model is run: packing, attention, and the start-up checks of each shortcut."""
