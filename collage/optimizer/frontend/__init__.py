"""From a model file to the placement graph, with sample data and the reference's answers."""
