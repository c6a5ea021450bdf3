"""What a group is made of, and the plain values that a run takes and gives. Nothing here runs."""
