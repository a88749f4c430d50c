"""What tools and steps share: the rule for side effects, and typed values."""
