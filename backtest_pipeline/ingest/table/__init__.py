"""A loaded source: its ordered versions, their index and their digests."""
