"""The CPU: eager NumPy, or machine code generated through llvmlite."""
