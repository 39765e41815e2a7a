"""What the command line tells people about options: the help, and what they meant by a mistake."""
