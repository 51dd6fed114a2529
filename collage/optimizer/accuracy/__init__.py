"""The answers that a module must give, and how nearly."""
