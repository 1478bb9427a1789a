"""Pure: from an Environment to findings and verdicts."""
