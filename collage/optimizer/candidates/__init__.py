"""From the backends' patterns and rules to the candidates that are worth measuring."""
