"""Combining a search's data, model and task into trainers. This package does not import Ray."""
