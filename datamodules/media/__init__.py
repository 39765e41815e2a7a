"""From what a row says about its images, videos and sounds to their decoded content."""
