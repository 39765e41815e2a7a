"""What differs between kinds of model: how they are loaded, what they take as input, and their special layers."""
