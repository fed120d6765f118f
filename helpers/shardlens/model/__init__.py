"""Frozen descriptions of meshes, shards, collectives and programs. Imports no JAX and no other part."""
