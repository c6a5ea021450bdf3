"""Studies: methods by scales by injections by seeds, and what can be concluded from them."""
