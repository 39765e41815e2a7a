"""Tools in a conversation: how they are described, called and answered in the tokens of a model."""
