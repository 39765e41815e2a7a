"""What a model can call in an episode: functions, environments and servers."""
