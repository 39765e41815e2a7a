"""What every layer may use: safe ways to write files, and the paths of earlier releases."""
