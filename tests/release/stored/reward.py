def letters(response, answer):
    """Differs between random responses."""
    return sum(map(str.isalpha, response)) / 16
