"""From prompts to graded groups of rollouts."""
