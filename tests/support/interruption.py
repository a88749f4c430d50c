"""Ctrl-C at a chosen point."""

import dis
import gc
import itertools
import sys

_RESUME = dis.opmap["RESUME"]


def interrupted(action, step):
    """Raise Ctrl-C at the `step`th place where Python looks for signals. None if it ends first.

    Returns the exception. Keep it, as a notebook does, with all that its traceback refers to.
    """
    places, raised = itertools.count(), []

    def on_event(frame, event, _):
        if _is_place(frame, event) and next(places) == step:
            raised.append(KeyboardInterrupt(f"at the {event} of {frame.f_code.co_qualname}"))
            raise raised[0]

    gc.disable()  # finalizers would add places, and not the same ones each time
    try:
        sys.setprofile(on_event)
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        gc.enable()
    return raised.pop() if raised else None


def _is_place(frame, event):
    code = frame.f_code
    # Python's own import machinery would keep its lock, and no other thread could import again.
    if code.co_name == "close" or code.co_filename.startswith("<frozen importlib"):
        return False
    return event == "c_return" or (event == "call" and not _only_delegates(frame))


def _only_delegates(frame):
    """A generator that resumes inside `yield from` leaves signals to the one that it waits for."""
    opcode, where = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return opcode == _RESUME and where & 3 >= 2
