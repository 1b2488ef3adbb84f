"""Each part of the recipe against its alternatives, at equal tokens."""
