"""Decides which checks a kernel needs. A proof that is unsure keeps the check."""
