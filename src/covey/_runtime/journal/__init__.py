"""One run's journal: its entries, what follows from them, and the `Result` read from it."""
