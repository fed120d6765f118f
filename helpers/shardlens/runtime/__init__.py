"""Everything that talks to JAX: devices, targets, lowering, compiling and running."""
