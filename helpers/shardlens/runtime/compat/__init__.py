"""Every use of JAX's private or experimental API, and every difference between JAX versions.

Only private modules that have kept their place for years are imported at the top of a file. The others are imported in
the functions that need them, so that an old JAX gets as far as `require_supported_jax`, and a new one loses only what
has moved.
"""
