"""What each column of a table is for: the model's prompt, the answer, media, or nothing."""
