"""What passes between a method and the engine that serves it."""
