"""Tensors: views of storage, their partitions, and their exchange with other libraries."""
