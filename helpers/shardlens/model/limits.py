"""Input past these limits is refused at once."""

MAX_TEXT_BYTES = 1 << 30
MAX_NESTING = 100
MAX_DEVICES = 1 << 16
MAX_CPU_DEVICES = 1 << 12
"""Each simulated device costs a thread or more."""
