"""Trained weights outside the search: writing them to files, loading them again and scoring them."""
