"""Models, peers and the scripts behind every published figure."""
