"""The last resort for errors in words that no reader of clues knows: who complains, and of what."""
