"""Cut a smaller model out of a larger one, keeping the layers and neurons that matter most on the data."""
