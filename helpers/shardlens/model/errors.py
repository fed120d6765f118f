"""The error and the warning that shardlens raises."""


class ShardlensError(Exception):
    """Base of every error that shardlens raises. The message names the cause and the cure."""


class ShardlensWarning(UserWarning):
    """A result was produced, but may be incomplete. The message says why."""
