"""Runs thread IR as a GPU would, to test the back end without one."""
