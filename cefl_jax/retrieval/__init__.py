"""Search, evaluation, re-ranking and clustering of embeddings, in linear memory."""
