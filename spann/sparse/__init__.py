"""Text as terms: the tokenizer of text matches and text indexes."""
