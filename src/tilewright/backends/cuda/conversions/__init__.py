"""Converts small integers to floats without the conversion instructions."""
