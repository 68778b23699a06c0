"""Turns a program on tiles into a program for one thread."""
