"""Ctrl-C at a chosen point."""

import itertools
import sys


def interrupted(action, step):
    """Raise Ctrl-C at the `step`th place where Python looks for signals. False if it ends first."""
    places = itertools.count()

    def on_event(frame, event, _):
        is_place = event in ("call", "c_return") and frame.f_code.co_name != "close"
        if is_place and next(places) == step:
            raise KeyboardInterrupt

    try:
        sys.setprofile(on_event)
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(places) > step
