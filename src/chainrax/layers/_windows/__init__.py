"""Sliding windows: their geometry, and the rules of convolution and pooling."""
