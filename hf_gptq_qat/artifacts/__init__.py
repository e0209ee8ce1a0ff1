"""What is written to disk: the tensor layout, the manifest, the card, and the folder as a whole."""
