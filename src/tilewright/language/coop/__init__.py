"""The cooperative primitives, written on shuffles, barriers and scratch memory. The race proof covers their code."""
