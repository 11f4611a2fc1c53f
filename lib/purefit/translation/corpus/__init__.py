"""Reading parallel text in its published forms, and keeping it tokenised."""
