"""Work that may crash or hang, run in a child of the target interpreter."""
