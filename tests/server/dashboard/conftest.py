from testkit.services import store  # noqa: F401
