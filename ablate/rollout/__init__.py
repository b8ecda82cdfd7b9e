"""The one episode loop that training and evaluation share, and what generates its tokens."""
