"""From chosen candidates to an annotated Relax module, and to a program that runs."""
