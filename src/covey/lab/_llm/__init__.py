"""Methods in which a language model decides, as a covey group, at decision points."""
