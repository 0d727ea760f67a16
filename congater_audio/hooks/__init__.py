"""Finding places in a foreign model, and running gates there."""
