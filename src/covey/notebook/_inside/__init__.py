"""Code that runs in the kernel's process, from a copy, so it imports nothing of covey's."""
