"""Methods in which a language model assigns the jobs. Each decision is a run of a covey group."""
