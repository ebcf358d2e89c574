"""One attempt at one message: the choice of a handler, its `Context`, and what follows a failure."""
