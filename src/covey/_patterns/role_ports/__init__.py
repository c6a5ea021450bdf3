"""The state picks a role, a member fills it, and the role's action moves the state."""
