"""What every layer may use: safe ways to write to files and the console, and the paths of earlier releases."""
