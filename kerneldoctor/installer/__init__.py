"""Changes an environment all at once or not at all: lock, stage, journal, swap, undo."""
