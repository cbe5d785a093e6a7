"""The selective scan: one operator, and one module per back end."""
