"""A family's side of a conversation: its chat template, and the tokens that frame and end a turn."""
