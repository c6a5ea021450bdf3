"""The built-in operators. Each is a function from a case to the sites of one kind of fault."""
