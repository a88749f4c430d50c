"""Sessions that other programs wrote, and the runs recorded in them."""
