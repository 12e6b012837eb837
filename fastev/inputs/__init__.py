"""What users pass: steps, tags and text, array-likes, and containers of them."""
