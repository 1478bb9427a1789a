"""Hub kernels: who is trusted, which build fits, and whether its files are what was downloaded."""
