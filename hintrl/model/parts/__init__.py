"""What a layer is made of. Each part lists its weights, and a mixer also has a cache."""
