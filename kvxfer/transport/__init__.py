"""The data paths. They see addresses and strides, never tensors or models."""
