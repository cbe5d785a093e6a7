"""Both papers' losses."""
