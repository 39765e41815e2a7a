"""From prompts to the tokens and media features that the policy takes."""
