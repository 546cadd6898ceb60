"""The version of the stored format of experiments and exports."""

FORMAT_VERSION = 2
"""The format of new experiments.

An experiment keeps the format that it was created with, and its data and code are read by that format's rules, so that
its splits, preprocessing and fingerprints stay the same. docs/experiments.md lists the differences.
"""
