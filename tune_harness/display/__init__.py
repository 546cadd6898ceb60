"""What people read in a terminal. Imports neither torch nor Ray."""
