"""Large numbers and times, as people read them."""

import datetime

import humanize


def count(number: float) -> str:
    """As in 8.19k or 2.78T."""
    return f"{number:.0f}" if number < 1000 else humanize.metric(number).replace(" ", "").replace("G", "B")


def duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
