"""Speculative decoding: guessing the next tokens, so that one forward pass can verify several."""
