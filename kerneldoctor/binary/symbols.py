"""What the name of a symbol says."""

from __future__ import annotations

import re


def string_abi(symbol: str) -> bool | None:
    """True if a mangled name uses the C++11 std::string, False for the old one, None if it uses neither."""
    if "__cxx11" in symbol or "B5cxx11" in symbol:
        return True
    position = 0
    # Identifiers carry their length; skip them, or "Ss" inside a name would count.
    token = re.compile(r"Ss|[ST][0-9A-Z]*_|L[a-z]n?[0-9]+E|[CD][0-9]|[0-9]{1,4}")
    while match := token.search(symbol, position):
        if match[0] == "Ss":
            return False
        position = match.end()
        if match[0].isdecimal():
            position += int(match[0])
    return None


def is_torch_symbol(symbol: str) -> bool:
    """Is this name one that torch's libraries define: in its C++ namespaces (Itanium or MSVC) or its C shim?"""
    return bool(
        re.match(
            r"aoti_torch_|torch_|THP[A-Z]"
            r"|_Z(?:T[VISHW]|GV|T[hv][n0-9_]+|Z)?N[KRO]*(?:3c10|4c10d|2at|5torch|6caffe2|8pybind116detail11type_casterIN(?:2at|3c10))"
            r"|_Z[0-9]+THP"
            r"|\?[^@]*@(?:[^@]+@)*?(?:c10|at|torch|caffe2)@@",
            symbol,
        )
    )
