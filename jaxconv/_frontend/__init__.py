"""What users call: it reads their arguments, and binds a primitive."""
