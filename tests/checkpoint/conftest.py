from tests.checkpoint.stores import far, impatient  # noqa: F401
