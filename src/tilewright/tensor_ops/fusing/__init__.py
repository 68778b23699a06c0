"""What `tw.fuse` and a tensor's arithmetic are made of: a function's survey, its launches, and their kernels."""
