"""Why ranks could not be had. Each message gives the cause and the remedy."""


class LaunchError(Exception):
    """Ranks could not be started, which is an error of the test."""


class NoMpiError(LaunchError):
    """There is no MPI library at all."""


class NotEnoughResources(Exception):
    """The test cannot run here, through no fault of its own, so it is skipped."""
