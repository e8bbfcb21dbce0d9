"""How far a model is from its original: KL divergence, perplexity, answers and task scores."""
