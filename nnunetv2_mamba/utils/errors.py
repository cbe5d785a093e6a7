"""The exception for invalid input, and the formatting of its messages."""

from collections.abc import Iterable, Set


class InputError(ValueError):
    """A file, argument or setting cannot be used. The message names the cause and, where there is one, the fix."""


def format_truncated_list(items: Iterable[object], max_items: int = 5) -> str:
    """Format a list for a message.

    Args:
        items: The items. A set is sorted, so that the message is reproducible.
        max_items: How many to show.

    Returns:
        Text such as "a, b and 3 more".
    """
    names = sorted(map(str, items)) if isinstance(items, Set) else list(map(str, items))
    return ", ".join(names[:max_items]) + (f" and {len(names) - max_items} more" if len(names) > max_items else "")
