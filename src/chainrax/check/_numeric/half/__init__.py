"""Measuring a function that insists on half precision, such as a compiled kernel."""
