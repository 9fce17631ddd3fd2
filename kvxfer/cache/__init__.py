"""What a cache means, and where its bytes live."""
