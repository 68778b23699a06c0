"""The back end for NVIDIA GPUs. `lower.py` lists its passes."""
