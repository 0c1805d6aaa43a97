"""What both faces stand on: traffic, profiles, the twin, and the search for adapters and slots."""
