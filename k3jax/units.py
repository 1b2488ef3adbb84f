"""Large numbers, as people read them."""

import humanize


def count(number: float) -> str:
    """As in 8.19k or 2.78T."""
    return f"{number:.0f}" if number < 1000 else humanize.metric(number).replace(" ", "").replace("G", "B")
