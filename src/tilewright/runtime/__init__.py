"""Devices, streams and storage."""
