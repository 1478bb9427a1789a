"""From pasted text to causes: source and cleaning, then facts and clues, then ranking.

The errors that are recognised are data, in catalogue/errors.json and catalogue/guesses.json.
"""
