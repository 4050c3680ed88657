"""Raw keys: their hashes, the map from keys to rows, and the step ahead of a lookup."""
