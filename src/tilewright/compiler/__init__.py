"""Takes a kernel from Python to an `Artifact`, and keeps artifacts on disk."""
