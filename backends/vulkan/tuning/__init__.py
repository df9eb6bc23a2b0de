"""Equal forms of a call, and following a table that chooses among them."""
