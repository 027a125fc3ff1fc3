"""Records to formatted text to parts to rows. No torch and no Ray."""
