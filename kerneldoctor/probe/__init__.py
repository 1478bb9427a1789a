"""From the machine to an Environment, without the network and without importing torch or diffusers."""
