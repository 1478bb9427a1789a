"""From pasted text to causes: source, cleaning, then facts and clues, then ranking."""
