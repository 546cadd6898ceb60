"""The stored experiment: manifest, journal and checkpoints. Imports neither torch nor Ray."""
