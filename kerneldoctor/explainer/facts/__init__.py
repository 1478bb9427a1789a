"""What a text says about the environment that it came from."""
