"""What each output was made from, and which of its rows still hold."""
