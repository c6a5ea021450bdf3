"""The methods that are not composed from a kernel, one to a file."""
