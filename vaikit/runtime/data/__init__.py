"""The reader of the user's data, on the host and the board alike."""
