"""Input conversion and validation, array library dispatch, and the thread pool."""
