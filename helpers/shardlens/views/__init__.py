"""Text, HTML and pictures, each drawn from the model."""
