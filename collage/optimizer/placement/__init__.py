"""From measured candidates to the placement that ships."""
