"""Plain, frozen data. Named tuples rather than dataclasses, which would double the cost of starting up."""
