"""The gate at the embedding, fitted in closed form."""
