"""The two ways to run a plan: the C++ kernel, and XLA operations."""
