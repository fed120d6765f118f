"""The objects that users hold. They join the other parts, and load JAX and matplotlib on first use."""
