"""Finding a model's blocks and layers and running it, with no knowledge of any architecture."""
