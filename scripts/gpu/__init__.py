"""The check for a real GPU, the kit that carries it there, and the count of launches."""
