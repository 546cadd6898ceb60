"""A container for the values of a picklable object that belong to one process."""

from types import SimpleNamespace


class ProcessLocal(SimpleNamespace):
    """A set of attributes that is empty after unpickling."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ProcessLocal, ()
