"""What the methods of `Context` do, by subject."""
