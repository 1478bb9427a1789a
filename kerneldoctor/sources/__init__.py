"""Lists and downloads wheels: pip, simple indexes, GitHub releases and wheelhouses."""
