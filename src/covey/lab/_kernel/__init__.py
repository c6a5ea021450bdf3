"""The allocators, schedulers and shield from which kernel methods are composed."""
