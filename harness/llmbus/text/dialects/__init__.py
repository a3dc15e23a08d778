"""How models write tool calls: finding out, reading them, and enforcing them."""
