"""Where runs and all that they share are kept. All of the package's SQL is in here."""
