"""How a backend says that it has launched nothing, so that another may take the call."""


class NotLaunchedError(RuntimeError):
    """A backend gave up before it changed any state, such as for a kernel that does not compile."""


class TooLargeError(NotLaunchedError):
    """The same, for this call's size alone: the backend still takes smaller ones."""
