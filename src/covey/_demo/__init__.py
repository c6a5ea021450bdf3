"""The refund desk that `covey demo` runs."""
