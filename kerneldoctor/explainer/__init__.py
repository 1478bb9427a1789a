"""From pasted text to causes. The errors that are recognised are data, in catalogue/errors.json.

`text` cleans and searches the text. `environment`, `interpreter` and `reports` read its facts, and `case` holds both.
`causes` matches the known errors, with `terms`, `binaries`, `imports` and `runtime`, and ranks them.
`fixes` words the steps.
"""
