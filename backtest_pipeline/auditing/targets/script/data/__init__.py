"""The data files that a script reads, and changed copies of them."""
