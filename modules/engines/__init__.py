"""What generates the rollouts: the policy itself, vLLM in the same process, or vLLM servers."""
