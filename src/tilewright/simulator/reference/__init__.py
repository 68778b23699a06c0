"""Runs tile IR. This defines the language, and is the device "cpu"."""
