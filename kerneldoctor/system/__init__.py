"""Plumbing that touches the machine: child processes, storage, settings, locks, HTTP."""
